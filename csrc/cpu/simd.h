// One vector type for every instruction set. The compiler's flags decide its width.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#ifdef __x86_64__
// GCC 12 warns about the operands that its own AVX-512 intrinsics leave undefined.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include "core/span.h"

namespace msf::cpu {

#if defined(__AVX512F__) || defined(MSF_EMULATE_AVX512_BF16)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));

template <class To, class From>
MSF_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

MSF_INLINE Vec splat(float x) { return x - Vec{}; }

template <int... Lane>
MSF_INLINE Ints lane_index(std::integer_sequence<int, Lane...>) {
  return Ints{Lane...};
}
MSF_INLINE Ints lane_index() { return lane_index(std::make_integer_sequence<int, kLanes>()); }

// The vector whose lane i is lane Pick::lane(i) of a and b laid end to end.
template <class Pick, int... Lane>
MSF_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::lane(Lane)...);
#else
  return __builtin_shuffle(a, b, Ints{Pick::lane(Lane)...});
#endif
}
template <class Pick>
MSF_INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, kLanes>());
}

template <int Distance>
struct Partner {
  static constexpr int lane(int i) { return i ^ Distance; }
};

template <int Distance = kLanes / 2>
MSF_INLINE float sum_lanes(Vec v) {
  if constexpr (Distance == 0) {
    return v[0];
  } else {
    return sum_lanes<Distance / 2>(v + shuffle<Partner<Distance>>(v, v));
  }
}

// Both return `b` when either is NaN, as x86's instructions do.
MSF_INLINE Vec min(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_min_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_min_ps(a, b);
#else
  return a < b ? a : b;
#endif
}
MSF_INLINE Vec max(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

// exp(x) for x <= 0, within 2e-7 of the true value. It is 0 below -87 and keeps a NaN.
MSF_INLINE Vec exp_nonpositive(Vec x) {
  // Adding 1.5 * 2^23 rounds to an integer n and leaves n, with the exponent bias, in the low bits.
  constexpr float kRound = 12582912.0f + 127.0f;
  const Vec rounded = x * 1.44269504f + kRound, n = rounded - kRound;
  const Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts.
  Vec p = r * 0.0082903178f + 0.0418979876f;                // A minimax fit on |r| <= ln 2 / 2.
  p = p * r + 0.166676365f;
  p = p * r + 0.499991491f;
  p = p * r + 0.999999707f;
  p = p * r + 1.0f;
  return x < -87.0f ? Vec{} : p * bit_cast<Vec>(bit_cast<Bits>(rounded) << 23);
}

// How many lanes of a vector hold data: Full, or an int for the ragged end of a row.
struct Full {
  constexpr operator int() const { return kLanes; }
};

MSF_INLINE Vec zero_beyond(Vec v, Full) { return v; }
MSF_INLINE Vec zero_beyond(Vec v, int count) { return lane_index() < count ? v : Vec{}; }

// Calls body(index, count) for each vector of [0, n).
template <class Body>
MSF_INLINE void for_each_vector(int64_t n, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= n; i += kLanes) body(i, Full{});
  if (i < n) body(i, static_cast<int>(n - i));
}

// The same with body(index, count, chain): neighbouring vectors get different chains, so that a sum
// kept per chain does not wait for its own last addition.
constexpr int kChains = 4;

template <class Body>
MSF_INLINE void for_each_vector_chained(int64_t n, Body body) {
  int64_t i = 0;
  for (; i + kChains * kLanes <= n; i += kChains * kLanes) {
#pragma GCC unroll 4
    for (int chain = 0; chain < kChains; ++chain) body(i + chain * kLanes, Full{}, chain);
  }
  for_each_vector(n - i, [&](int64_t j, auto count) { body(i + j, count, 0); });
}

struct ChainedSum {
  Vec chains[kChains] = {};

  MSF_INLINE Vec& operator[](int chain) { return chains[chain]; }
  MSF_INLINE float total() const {
    return sum_lanes((chains[0] + chains[1]) + (chains[2] + chains[3]));
  }
};

}  // namespace msf::cpu
