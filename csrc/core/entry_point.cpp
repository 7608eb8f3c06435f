#include "core/entry_point.h"

#include <cstdio>
#include <map>
#include <mutex>
#include <new>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace msf {
namespace {

DType parse_dtype(std::string_view name) {
  static constexpr std::pair<std::string_view, DType> kNames[] = {
      {"float32", DType::F32}, {"float16", DType::F16}, {"bfloat16", DType::BF16},
      {"none", DType::None},   {"int64", DType::I64},   {"bool", DType::Bool},
      {"int32", DType::I32},   {"int16", DType::I16},   {"int8", DType::I8},
      {"uint64", DType::I64},  {"uint32", DType::I32},  {"uint16", DType::I16},
      {"uint8", DType::I8}};
  for (const auto& [known, dtype] : kNames) {
    if (name == known) return dtype;
  }
  return DType::Unsupported;
}

void require_real_memory(const Tensor& t) {
  require(t.rank >= 0 && std::all_of(t.dims, t.dims + t.rank, [](int64_t d) { return d >= 0; }),
          t.name, "has a negative size");
  // An empty tensor can name any other sizes, and strides are products of them.
  double extent = 1;
  for (int axis = 0; axis < t.rank; ++axis) extent *= std::max<int64_t>(t.dims[axis], 1);
  require(extent <= 0x1p48, t.name, "has sizes that no memory could hold");
  require(t.span.data || !t.present() || t.numel() == 0, t.name, "has no memory");
}

thread_local char last_error[256];

thread_local size_t output_count;
std::mutex declarations_mutex;
std::map<std::pair<std::string, size_t>, TypeIds> declarations;  // By kernel and count of outputs.

}  // namespace

Arguments parse_arguments(int count, void** params, int* ranks, int64_t** shapes,
                          const char** dtypes) {
  std::vector<Tensor> tensors;
  tensors.reserve(std::max(count, 0));
  for (int i = 0; i < count; ++i) {
    const Span span{params ? params[i] : nullptr, parse_dtype(dtypes[i])};
    tensors.push_back({span, ranks[i], shapes[i], "an argument"});
    if (params) require_real_memory(tensors.back());
  }
  return Arguments(std::move(tensors));
}

int guarded(const char* kernel, const std::function<void()>& launch) noexcept {
  const auto fail = [&](Status status, const char* cause) {
    std::snprintf(last_error, sizeof last_error, "%s", cause);
    std::fprintf(stderr, "mindspore_fused: %s: %s\n", kernel, cause);
    return status;
  };
  try {
    launch();
    return kOk;
  } catch (const std::invalid_argument& error) {
    return fail(kBadArgument, error.what());
  } catch (const std::bad_alloc&) {
    return fail(kOutOfMemory, "out of memory");
  } catch (const std::exception& error) {
    return fail(kLaunchFailed, error.what());
  }
}

Shape counted(Shape output) {
  output_count = 1;
  return output;
}

Shapes counted(Shapes outputs) {
  output_count = outputs.size();
  return outputs;
}

TypeIds output_types(const char* kernel, const TypeIds& inputs) {
  const std::lock_guard lock(declarations_mutex);
  const auto declared = declarations.find({kernel, std::exchange(output_count, 0)});
  if (declared == declarations.end()) {
    throw std::logic_error(
        "mindspore_fused: a loaded graph that holds a kernel runs only on the shapes that it was "
        "exported with. Export under use_backend(\"fallback\")");
  }
  TypeIds types = declared->second;
  for (int& type : types) type = type < 0 ? -type : inputs.at(type);
  return types;
}

// For each output: the place of the input whose dtype it has, or its own dtype's number, negated.
MSF_EXPORT void DeclareOutputTypes(const char* kernel, const int* models, int count) {
  const std::lock_guard lock(declarations_mutex);
  declarations[{kernel, count}].assign(models, models + count);
}

MSF_EXPORT int Interface() { return kInterface; }

// Why this thread's last call failed.
MSF_EXPORT const char* LastError() { return last_error; }

}  // namespace msf
