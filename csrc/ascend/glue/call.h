// One call of an entry point, in MindSpore's terms. Eager and compiled code both come through here.
//
// A call is a kernel's name, some tensors, and `slots`: for each input of the entry point, the
// index of its tensor, or -1 for None.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>
#include <vector>

#include "ascend/context.h"
#include "core/aot.h"
#include "custom_op_api.h"

namespace msf::glue {

using Numbers = std::vector<int64_t>;

inline void* library = nullptr;

template <class Function>
Function* symbol(const std::string& name) {
  void* found = library ? dlsym(library, name.c_str()) : nullptr;
  if (!found) throw std::runtime_error("mindspore_fused: the kernel library lacks " + name);
  return reinterpret_cast<Function*>(found);
}

inline size_t exchange_size(const std::string& kernel) {
  const bool is_needed = library && dlsym(library, (kernel + "NeedsExchange").c_str());
  return is_needed ? ascend::Context::kExchangeSize : 0;
}

struct Operand {
  Numbers shape;
  mindspore::TypeId type = mindspore::kMetaTypeNone;
  void* data = nullptr;
};

inline const char* dtype_name(mindspore::TypeId type) {
  using namespace mindspore;
  static const std::pair<TypeId, const char*> kNames[] = {
      {kMetaTypeNone, "none"},         {kNumberTypeFloat32, "float32"},
      {kNumberTypeFloat16, "float16"}, {kNumberTypeBFloat16, "bfloat16"},
      {kNumberTypeBool, "bool"},       {kNumberTypeInt8, "int8"},
      {kNumberTypeInt16, "int16"},     {kNumberTypeInt32, "int32"},
      {kNumberTypeInt64, "int64"},     {kNumberTypeUInt8, "uint8"},
      {kNumberTypeUInt16, "uint16"},   {kNumberTypeUInt32, "uint32"},
      {kNumberTypeUInt64, "uint64"}};
  for (const auto& [known, name] : kNames) {
    if (known == type) return name;
  }
  return "unsupported";
}

class Call {
 public:
  Call(std::string kernel, const Numbers& slots, const std::vector<Operand>& tensors)
      : kernel_(std::move(kernel)) {
    for (int64_t slot : slots) args_.push_back(slot < 0 ? Operand{} : tensors.at(slot));
  }

  std::vector<Numbers> output_shapes(size_t count) {
    lay_out();
    const std::string name = kernel_ + "InferShape";
    if (count == 1) return {symbol<Infer<Numbers>>(name)(ranks_.data(), shapes_.data(), nullptr)};
    return symbol<Infer<std::vector<Numbers>>>(name)(ranks_.data(), shapes_.data(), nullptr);
  }

  void launch(const std::vector<Operand>& outputs, ascend::Context context) {
    args_.insert(args_.end(), outputs.begin(), outputs.end());
    lay_out();
    if (symbol<AotEntry>(kernel_)(args_.size(), params_.data(), ranks_.data(), shapes_.data(),
                                  dtypes_.data(), &context, nullptr) != kOk) {
      throw std::runtime_error(kernel_ + ": " + symbol<const char*()>("LastError")());
    }
  }

 private:
  template <class Result>
  using Infer = Result(int*, int64_t**, void*);

  void lay_out() {
    for (Operand& arg : args_) {
      params_.push_back(arg.data);
      ranks_.push_back(arg.shape.size());
      shapes_.push_back(arg.shape.data());
      dtypes_.push_back(dtype_name(arg.type));
    }
  }

  std::string kernel_;
  std::vector<Operand> args_;
  std::vector<void*> params_;
  std::vector<int> ranks_;
  std::vector<int64_t*> shapes_;
  std::vector<const char*> dtypes_;
};

// Registers a graph's op that takes a plan, `targets` tensors that it writes, and `sources` others.
// Returns its name.
std::string define_op(int targets, int sources);

}  // namespace msf::glue
