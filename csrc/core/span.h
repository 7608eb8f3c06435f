// Element types, and a pointer that knows its own.
#pragma once

#include <cstdint>

// Marks the few functions that host code and CUDA kernels share.
#ifdef __CUDACC__
#define MSF_INLINE __host__ __device__ __forceinline__
#else
#define MSF_INLINE inline __attribute__((always_inline))
#endif

namespace msf {

// Signed and unsigned integers share a tag: kernels only ever copy them.
enum class DType : uint8_t { None, F32, F16, BF16, Bool, I8, I16, I32, I64, Unsupported };

MSF_INLINE bool is_float(DType dtype) { return dtype >= DType::F32 && dtype <= DType::BF16; }
MSF_INLINE bool is_integer(DType dtype) { return dtype >= DType::Bool && dtype <= DType::I64; }

MSF_INLINE int size_of(DType dtype) {
  if (dtype == DType::F32 || dtype == DType::I32) return 4;
  if (dtype == DType::F16 || dtype == DType::BF16 || dtype == DType::I16) return 2;
  return dtype == DType::I64 ? 8 : 1;
}

struct Span {
  void* data;
  DType dtype;

  MSF_INLINE explicit operator bool() const { return dtype != DType::None; }
  MSF_INLINE Span operator+(int64_t elements) const {
    return {static_cast<char*>(data) + elements * size_of(dtype), dtype};
  }
  template <class T>
  MSF_INLINE T* as() const {
    return static_cast<T*>(data);
  }
};

template <class T>
MSF_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

}  // namespace msf
