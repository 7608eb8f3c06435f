// Standard normal numbers as a function of a key and a counter. It is not cryptographic.
//
// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011) turns a counter into four words, and
// Box-Muller turns each two into r cos(t) and r sin(t), for r = sqrt(-2 ln u) and t = 2 pi v.
//
// The code serves one counter or a vector of them. A backend's `Lanes` has the types Words and
// Floats, and these functions:
//
//   multiply(words, factor, high, low)   the two halves of each 64-bit product
//   value_of(words)                      as floats, for words below 2^24
//   with_bits(words), bits_of(floats)    the same bits in the other type
#pragma once

#include "core/rule.h"

namespace msf {

template <class T>
struct Quad {
  T a, b, c, d;
};

struct PhiloxKey {
  uint32_t first, second;
};

template <class Lanes, class Words>
MSF_INLINE Quad<Words> philox(Quad<Words> x, PhiloxKey key) {
  for (int round = 0; round < 10; ++round) {
    Words high_a, low_a, high_c, low_c;
    Lanes::multiply(x.a, 0xD2511F53, high_a, low_a);
    Lanes::multiply(x.c, 0xCD9E8D57, high_c, low_c);
    x = {high_c ^ x.b ^ key.first, low_c, high_a ^ x.d ^ key.second, low_a};
    key = {key.first + 0x9E3779B9, key.second + 0xBB67AE85};
  }
  return x;
}

// -ln(u) for u = coarse + fine in (0, 1). Their rounded sum would lose a u that is close to 1.
template <class Lanes, class Floats>
MSF_INLINE Floats minus_log(Floats coarse, Floats fine) {
  // u * 2^n = 1 + f lies between sqrt(1/2) and sqrt(2).
  constexpr uint32_t kOneLessRootOfHalf = 0x3f800000 - 0x3f3504f3;
  const auto n = 127 - ((Lanes::bits_of(coarse + fine) + kOneLessRootOfHalf) >> 23);
  const Floats power = Lanes::with_bits((127 + n) << 23);
  const Floats f = (coarse * power - 1.0f) + fine * power;
  // ln(1 + f) = 2 atanh(s), whose series is within 3e-9 of it after five terms.
  const Floats s = f / (f + 2.0f), q = s * s;
  const Floats series = 2.0f + q * (2.0f / 3 + q * (2.0f / 5 + q * (2.0f / 7 + q * (2.0f / 9))));
  return Lanes::value_of(n) * 0.693147181f - s * series;
}

// By Taylor's series, which is within 6e-8 for |x| <= pi / 2.
template <class Floats>
MSF_INLINE void sine_and_cosine(Floats x, Floats& sine, Floats& cosine) {
  const Floats q = x * x;
  sine = 1.0f / 362880 - q * (1.0f / 39916800);
  sine = x * (1.0f - q * (1.0f / 6 - q * (1.0f / 120 - q * (1.0f / 5040 - q * sine))));
  cosine = 1.0f / 40320 - q * (1.0f / 3628800 - q * (1.0f / 479001600));
  cosine = 1.0f - q * (0.5f - q * (1.0f / 24 - q * (1.0f / 720 - q * cosine)));
}

// u takes all of `first` and the low byte of `second`, and v the other 24 bits. Each is the middle
// of its interval. With 40 bits the tails reach 7.5 deviations, where 24 would end them at 5.9.
template <class Lanes, class Words, class Floats>
MSF_INLINE void box_muller(Words first, Words second, Floats& r_cos, Floats& r_sin) {
  const Floats coarse = Lanes::value_of(first >> 8) * 0x1p-24f;
  const Floats fine = (Lanes::value_of((first & 255) << 8 | (second & 255)) + 0.5f) * 0x1p-40f;
  Floats r = 2.0f * minus_log<Lanes>(coarse, fine);
  take_root(r);
  // The top bit of v is half a turn, and so a sign. The rest of t is pi / 2 - x.
  r = Lanes::with_bits(Lanes::bits_of(r) | (second & 0x80000000));
  const Floats x = (0x1p22f - 0.5f - Lanes::value_of(second << 1 >> 9)) * (3.14159265f * 0x1p-23f);
  sine_and_cosine(x, r_cos, r_sin);
  r_cos *= r, r_sin *= r;
}

template <class Lanes>
MSF_INLINE auto normals(Quad<typename Lanes::Words> counter, PhiloxKey key) {
  const auto words = philox<Lanes>(counter, key);
  Quad<typename Lanes::Floats> z;
  box_muller<Lanes>(words.a, words.b, z.a, z.b);
  box_muller<Lanes>(words.c, words.d, z.c, z.d);
  return z;
}

}  // namespace msf
