// Loads and stores between any element type and float32 vectors. None touches a byte past `count`.
#pragma once

#include <cstdlib>
#include <memory>
#include <new>

#include "cpu/simd.h"

namespace msf::cpu {

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

// GCC splits these conversions in halves unless it is given the instruction.
MSF_INLINE Bits widen(Shorts s) {
#if defined(__AVX512F__)
  return bit_cast<Bits>(_mm512_cvtepu16_epi32(bit_cast<__m256i>(s)));
#elif defined(__AVX2__)
  return bit_cast<Bits>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(s)));
#else
  return __builtin_convertvector(s, Bits);
#endif
}
MSF_INLINE Shorts narrow(Bits b) {
#if defined(__AVX512F__)
  return bit_cast<Shorts>(_mm512_cvtepi32_epi16(bit_cast<__m512i>(b)));
#elif defined(__AVX2__)
  const __m256i v = bit_cast<__m256i>(b);
  return bit_cast<Shorts>(
      _mm_packus_epi32(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1)));
#else
  return __builtin_convertvector(b, Shorts);
#endif
}

// How a vector of T lies in memory. Encoding rounds to nearest even.
template <class T>
struct Codec;

template <>
struct Codec<float> {
  using Stored = Vec;
  static MSF_INLINE Vec decode(Vec v) { return v; }
  static MSF_INLINE Vec encode(Vec v) { return v; }
};

template <>
struct Codec<bool> {
  using Stored = Bytes;
  static MSF_INLINE Vec decode(Bytes b) {
    return __builtin_convertvector(bit_cast<Ints>(widen(__builtin_convertvector(b, Shorts))), Vec);
  }
};

template <>
struct Codec<BFloat16> {
  using Stored = Shorts;
  static MSF_INLINE Vec decode(Shorts s) { return bit_cast<Vec>(widen(s) << 16); }
  static MSF_INLINE Shorts encode(Vec v) {
    const Bits bits = bit_cast<Bits>(v);
    const Bits rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    return narrow(v == v ? rounded : Bits{} + 0x7fc0);  // Rounding could carry a NaN over to 0.
  }
};

template <>
struct Codec<Half> {
  using Stored = Shorts;
#if defined(__AVX512F__)
  static MSF_INLINE Vec decode(Shorts s) { return _mm512_cvtph_ps(bit_cast<__m256i>(s)); }
  static MSF_INLINE Shorts encode(Vec v) { return bit_cast<Shorts>(_mm512_cvtps_ph(v, 0)); }
#elif defined(__F16C__)
  static MSF_INLINE Vec decode(Shorts s) { return _mm256_cvtph_ps(bit_cast<__m128i>(s)); }
  static MSF_INLINE Shorts encode(Vec v) { return bit_cast<Shorts>(_mm256_cvtps_ph(v, 0)); }
#elif defined(__aarch64__)
  using Halves = __fp16 __attribute__((vector_size(2 * kLanes)));
  static MSF_INLINE Vec decode(Shorts s) {
    return __builtin_convertvector(bit_cast<Halves>(s), Vec);
  }
  static MSF_INLINE Shorts encode(Vec v) {
    return bit_cast<Shorts>(__builtin_convertvector(v, Halves));
  }
#else
  // Neither direction computes with a float32 denormal, which the kernels flush to zero.
  static constexpr uint32_t kRebias = (127 - 15) << 23;
  static MSF_INLINE Vec decode(Shorts s) {
    const Bits sign = (widen(s) & 0x8000) << 16;
    const Ints magnitude = bit_cast<Ints>(widen(s) & 0x7fff);
    const Bits normal = (bit_cast<Bits>(magnitude) << 13) + kRebias;
    const Bits tiny = bit_cast<Bits>(__builtin_convertvector(magnitude, Vec) * 0x1p-24f);
    return bit_cast<Vec>(sign | (magnitude < 0x0400   ? tiny
                                 : magnitude < 0x7c00 ? normal
                                                      : normal + kRebias));
  }
  static MSF_INLINE Shorts encode(Vec v) {
    const Bits bits = bit_cast<Bits>(v) & 0x7fffffff, sign = (bit_cast<Bits>(v) >> 16) & 0x8000;
    const Vec a = bit_cast<Vec>(bits);
    const Bits normal = (bits - kRebias + 0xfff + ((bits >> 13) & 1)) >> 13;
    const Bits tiny = bit_cast<Bits>(a + 0.5f) & 0x7ff;  // The addition rounds to steps of 2^-24.
    const Bits beyond = a == a ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
    return narrow(sign | (a < 0x1p-14f ? tiny : a < 0x1p16f ? normal : beyond));
  }
#endif
};

// Lanes past `count` are 0.
template <class T, class Count = Full>
MSF_INLINE Vec load(const T* from, Count count = {}) {
  typename Codec<T>::Stored stored{};
  std::memcpy(&stored, from, sizeof(T) * static_cast<int>(count));
  return Codec<T>::decode(stored);
}

template <class T, class Count = Full>
MSF_INLINE void store(T* to, Vec v, Count count = {}) {
  const auto stored = Codec<T>::encode(v);
  std::memcpy(static_cast<void*>(to), &stored, sizeof(T) * static_cast<int>(count));
}

// Calls body(pointer) with the span's float type restored.
template <class Body>
MSF_INLINE void with_floats(Span span, Body body) {
  if (span.dtype == DType::F32) return body(span.as<float>());
  if (span.dtype == DType::F16) return body(span.as<Half>());
  return body(span.as<BFloat16>());
}

// For loops over tensors of unrelated dtypes. Those wait for memory, so a predictable branch per
// vector is cheaper than an instantiation per combination.
template <class Count = Full>
MSF_INLINE Vec load(Span from, int64_t i, Count count = {}) {
  if (from.dtype == DType::F32) return load(from.as<float>() + i, count);
  if (from.dtype == DType::F16) return load(from.as<Half>() + i, count);
  return load(from.as<BFloat16>() + i, count);
}

template <class Count = Full>
MSF_INLINE void store(Span to, int64_t i, Vec v, Count count = {}) {
  if (to.dtype == DType::F32) return store(to.as<float>() + i, v, count);
  if (to.dtype == DType::F16) return store(to.as<Half>() + i, v, count);
  return store(to.as<BFloat16>() + i, v, count);
}

constexpr int kCacheLine = 16;  // In floats.

// Asks for what lies `bytes` past `from`, which need not exist. A loop full of arithmetic fills the
// CPU's window, which then reaches too few loads to hide their latency.
MSF_INLINE void prefetch(const void* from, int64_t bytes = 4096) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + bytes));
}

inline int64_t pad_to_lanes(int64_t n) { return ceil_div<int64_t>(n, kLanes) * kLanes; }

// Uninitialised floats on cache-line boundaries. It only grows, so a thread_local one is reused.
class Buffer {
 public:
  float* reserve(int64_t floats) {
    if (floats > capacity_) {
      const int64_t rounded = ceil_div<int64_t>(floats, kCacheLine) * kCacheLine;
      void* memory = std::aligned_alloc(kCacheLine * sizeof(float), rounded * sizeof(float));
      if (!memory) throw std::bad_alloc();
      data_.reset(static_cast<float*>(memory));
      capacity_ = rounded;
    }
    return data_.get();
  }

  float* zeros(int64_t floats) {
    float* data = reserve(floats);
    if (floats > 0) std::memset(data, 0, floats * sizeof(float));
    return data;
  }

  // `values` as float32, or `absent` throughout if there are none, padded to whole vectors.
  const float* widened(Span values, int64_t n, float absent) {
    float* data = reserve(pad_to_lanes(n));
    for_each_vector(n, [&](int64_t i, auto count) {
      store(data + i, values ? load(values, i, count) : splat(absent));
    });
    return data;
  }

 private:
  struct Free {
    void operator()(float* data) const { std::free(data); }
  };
  std::unique_ptr<float, Free> data_;
  int64_t capacity_ = 0;
};

}  // namespace msf::cpu
