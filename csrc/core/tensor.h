// What a kernel sees of its arguments, and the guards that every entry point shares.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/span.h"

namespace msf {

// While a graph is compiled, a dimension may be -1 (unknown), and the shape {-2} (unknown rank).
using Shape = std::vector<int64_t>;

inline bool is_known(const Shape& shape) {
  return std::all_of(shape.begin(), shape.end(), [](int64_t dim) { return dim >= 0; });
}

inline int64_t last_dim(const Shape& shape) {
  return shape.empty() ? 1 : std::max<int64_t>(shape.back(), -1);
}

inline int64_t product(const int64_t* dims, size_t count) {
  int64_t result = 1;
  for (size_t i = 0; i < count; ++i) result *= dims[i];
  return result;
}

// The product of all dimensions but the last.
inline int64_t row_count(const Shape& shape) {
  return shape.empty() ? 1 : product(shape.data(), shape.size() - 1);
}

inline void require(bool holds, const char* argument, const char* rule) {
  if (!holds) throw std::invalid_argument(std::string(argument) + " " + rule);
}

// A contiguous tensor that belongs to the caller. An absent one has DType::None.
struct Tensor {
  Span span;
  int rank;
  const int64_t* dims;

  bool present() const { return span.dtype != DType::None; }
  int64_t numel() const { return product(dims, rank); }
  int64_t cols() const { return rank ? dims[rank - 1] : 1; }
  int64_t rows() const { return rank ? product(dims, rank - 1) : 1; }
  bool same_shape(const Tensor& other) const {
    return std::equal(dims, dims + rank, other.dims, other.dims + other.rank);
  }
};

// Inputs, then outputs.
using Args = std::vector<Tensor>;

// Each guard returns the tensor's span, so that a problem is checked as it is filled in.

inline Span floats(const Tensor& t, const char* name) {
  require(is_float(t.span.dtype), name, "must be float32, float16 or bfloat16");
  return t.span;
}

inline Span floats(const Tensor& t, int64_t numel, const char* name) {
  require(t.numel() == numel, name, "has the wrong number of elements");
  return floats(t, name);
}

inline Span optional_floats(const Tensor& t, int64_t numel, const char* name) {
  return t.present() ? floats(t, numel, name) : Span{};
}

inline Span like(const Tensor& t, const Tensor& model, const char* name) {
  require(t.span.dtype == model.span.dtype, name, "has the wrong dtype");
  require(t.same_shape(model), name, "has the wrong shape");
  return t.span;
}

inline float* float32s(const Tensor& t, int64_t numel, const char* name) {
  require(t.span.dtype == DType::F32, name, "must be float32");
  return static_cast<float*>(floats(t, numel, name).data);
}

// Scalars stay behind pointers: on a GPU they are in device memory, where only a kernel reads them.
inline const float* number(const Tensor& t, const char* name) { return float32s(t, 1, name); }

inline const int64_t* integer(const Tensor& t, const char* name) {
  require(t.span.dtype == DType::I64 && t.numel() == 1, name, "must be one int64");
  return static_cast<const int64_t*>(t.span.data);
}

// Scratch memory. Ops take it as a last output, because MindSpore does not resize a real workspace.
inline float* workspace(const Tensor& t, int64_t floats_needed) {
  require(t.span.dtype == DType::F32 && t.numel() >= floats_needed, "workspace", "is too small");
  return static_cast<float*>(t.span.data);
}

inline void require_count(const Args& args, size_t count) {
  require(args.size() == count, "the call", "has the wrong number of arguments");
}

// The length of each list, for an op that takes `lists` equally long lists and `others` arguments.
inline size_t list_length(const Args& args, size_t lists, size_t others) {
  const size_t length = args.size() < others ? 0 : (args.size() - others) / lists;
  require_count(args, length * lists + others);
  require(length <= 65536, "a list", "must hold at most 65,536 tensors");
  return length;
}

// Two threads must never update one buffer.
inline void require_distinct(const Tensor* targets, size_t count, const char* name) {
  std::vector<const void*> addresses;
  for (size_t i = 0; i < count; ++i) {
    if (targets[i].numel() > 0) addresses.push_back(targets[i].span.data);
  }
  std::sort(addresses.begin(), addresses.end(), std::less<>());
  require(std::adjacent_find(addresses.begin(), addresses.end()) == addresses.end(), name,
          "must not hold one tensor twice, nor two that share memory");
}

}  // namespace msf
