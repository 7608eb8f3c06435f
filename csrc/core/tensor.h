// What a kernel sees of one argument, and the guards that every problem shares.
#pragma once

#include <stdexcept>
#include <string>

#include "core/shape.h"
#include "core/span.h"

namespace msf {

inline void require(bool holds, const char* argument, const char* rule) {
  if (!holds) throw std::invalid_argument(std::string(argument) + " " + rule);
}

// A contiguous tensor that belongs to the caller. An absent one has DType::None.
struct Tensor {
  Span span;
  int rank;
  const int64_t* dims;
  const char* name;  // As in the op's signature, in mindspore_fused/_catalog.

  bool present() const { return span.dtype != DType::None; }
  int64_t numel() const { return product(dims, rank); }
  int64_t cols() const { return rank ? dims[rank - 1] : 1; }
  int64_t rows() const { return rank ? product(dims, rank - 1) : 1; }

  // Each guard returns what the problem keeps, so that a problem is checked as it is filled in.

  Span floats() const {
    require(is_float(span.dtype), name, "must be float32, float16 or bfloat16");
    return span;
  }

  Span floats(int64_t count) const {
    require(numel() == count, name, "has the wrong number of elements");
    return floats();
  }

  Span optional_floats(int64_t count) const { return present() ? floats(count) : Span{}; }

  const Tensor& shaped_like(const Tensor& model) const {
    require(std::equal(dims, dims + rank, model.dims, model.dims + model.rank), name,
            "has the wrong shape");
    return *this;
  }

  Span like(const Tensor& model) const {
    require(span.dtype == model.span.dtype, name, "has the wrong dtype");
    return shaped_like(model).span;
  }

  Span optional_like(const Tensor& model) const { return present() ? like(model) : Span{}; }

  float* float32s(int64_t count) const {
    require(span.dtype == DType::F32, name, "must be float32");
    return floats(count).as<float>();
  }

  // Scalars stay behind pointers: on a GPU they are in device memory, which only a kernel reads.
  const float* number() const { return float32s(1); }

  const int64_t* integer() const {
    require(span.dtype == DType::I64 && numel() == 1, name, "must be one int64");
    return span.as<int64_t>();
  }

  // Scratch memory is an op's last output, because MindSpore does not resize a real workspace.
  float* workspace(int64_t floats_needed) const {
    require(span.dtype == DType::F32 && numel() >= floats_needed, name, "is too small");
    return span.as<float>();
  }
};

}  // namespace msf
