// How a product holds its factors: always in 32-bit words, so that one micro-kernel serves all.
#pragma once

#include <type_traits>

#include "cpu/memory.h"

namespace msf::cpu {

enum class Factors {
  kFloat32,
  kRounded,  // A float32 with the value of a bfloat16.
  kPairs,    // Two bfloat16s that are neighbours along the summed axis.
};

// The faster of the two formats that round to bfloat16, on this processor.
Factors narrow_factors();

inline Factors factors_for(bool is_narrow) {
  return is_narrow ? narrow_factors() : Factors::kFloat32;
}

constexpr int values_per_word(Factors factors) { return factors == Factors::kPairs ? 2 : 1; }

inline int64_t words_for(Factors factors, int64_t values) {
  return factors == Factors::kPairs ? (values + 1) / 2 : values;
}

#if defined(__AVX512F__) || defined(MSF_EMULATE_AVX512_BF16)
constexpr bool kMayHavePairs = true;
#else
constexpr bool kMayHavePairs = false;
#endif

// Calls body(format), where format() is a constant.
template <class Body>
MSF_INLINE void with_format(Factors factors, Body body) {
  if constexpr (kMayHavePairs) {
    if (factors == Factors::kPairs) return body(std::integral_constant<Factors, Factors::kPairs>());
  }
  if (factors == Factors::kFloat32) {
    return body(std::integral_constant<Factors, Factors::kFloat32>());
  }
  return body(std::integral_constant<Factors, Factors::kRounded>());
}

// To the nearest bfloat16, and to the even one of two.
MSF_INLINE Vec rounded(Vec v) {
  const Bits bits = bit_cast<Bits>(v);
  const Bits nearest = (bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000;
  return bit_cast<Vec>(nearest | bit_cast<Bits>(v != v));  // Rounding could carry a NaN over to 0.
}

using Halves = uint16_t __attribute__((vector_size(4 * kLanes)));

// The two instructions of AVX512-BF16 are in assembly, so that the compiler uses them nowhere else
// and one library serves processors with and without them. Tests emulate them.

// The values of `low` and then those of `high`, as bfloat16.
MSF_INLINE Halves to_bfloat16(Vec low, Vec high) {
  Halves all;
#ifdef __AVX512F__
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(all) : "v"(low), "v"(high));
#else
  const Shorts halves[] = {Codec<BFloat16>::encode(low), Codec<BFloat16>::encode(high)};
  std::memcpy(&all, halves, sizeof all);
#endif
  return all;
}

// sum += a * b, for each value of a word.
template <bool InPairs>
MSF_INLINE void multiply_add(Vec& sum, Vec a, Vec b) {
  if constexpr (InPairs) {
#ifdef __AVX512F__
    Vec total = sum;  // GCC keeps an element of an array in memory if assembly writes to it.
    asm("vdpbf16ps %1, %2, %0" : "+v"(total) : "v"(a), "v"(b));
    sum = total;
#else
    const Bits x = bit_cast<Bits>(a), y = bit_cast<Bits>(b);
    sum += bit_cast<Vec>(x & 0xffff0000) * bit_cast<Vec>(y & 0xffff0000);
    sum += bit_cast<Vec>(x << 16) * bit_cast<Vec>(y << 16);
#endif
  } else {
    sum += a * b;
  }
}

// Unlike splat() it does no arithmetic, which would flush a pair that looks like a denormal.
MSF_INLINE Vec broadcast_word(const float* word) {
  return bit_cast<Vec>(Bits{} + bit_cast<uint32_t>(*word));
}

// Lane i is the pair (even[i], odd[i]).
template <int... Half>
MSF_INLINE Vec paired(Vec even, Vec odd, std::integer_sequence<int, Half...>) {
  const Halves all = to_bfloat16(even, odd);
#ifdef __clang__
  return bit_cast<Vec>(__builtin_shufflevector(all, all, (Half / 2 + Half % 2 * kLanes)...));
#else
  return bit_cast<Vec>(__builtin_shuffle(all, Halves{(Half / 2 + Half % 2 * kLanes)...}));
#endif
}
MSF_INLINE Vec paired(Vec even, Vec odd) {
  return paired(even, odd, std::make_integer_sequence<int, 2 * kLanes>());
}

}  // namespace msf::cpu
