// The arithmetic of GELU, written once for scalars and SIMD vectors.
//
// gelu(x) = x * cdf(x). Both forms of cdf are symmetric, so all follows from the tail cdf(-|x|).
// Working there avoids the cancellation in 1 + erf(x) and 1 + tanh(x) for negative x, and the tail
// underflows to an exact 0, which gives the right limits at infinity.
//
// `Math` supplies abs(v), min(v, limit) that keeps a NaN, reciprocal(v), and exp(v) for v <= 0 that
// flushes to 0 what float32 cannot hold in a normal number.
#pragma once

#include "core/span.h"

namespace msf {

template <class V>
struct Tail {
  V mass;     // cdf(-a)
  V density;  // cdf'(a)
};

struct ErfForm {
  // A minimax fit of cdf(-a) * exp(a^2 / 2) on [0, 14], with a relative error of 1.5e-7.
  static constexpr float kShrink = 0.3f, c1 = 0.119629302f, c2 = 0.120753905f, c3 = 0.0999138015f,
                         c4 = 0.128560637f, c5 = -0.0536818413f, c6 = 0.206351632f,
                         c7 = -0.157202049f, c8 = 0.0356745406f;
  static constexpr float kPeak = 0.39894228f;

  template <class Math, class V>
  static MSF_INLINE Tail<V> tail(V a) {
    const V t = Math::reciprocal(a * kShrink + 1.0f);
    const V p = ((((((t * c8 + c7) * t + c6) * t + c5) * t + c4) * t + c3) * t + c2) * t + c1;
    const V bell = Math::exp(a * a * -0.5f);
    return {p * t * bell, bell * kPeak};
  }
};

struct TanhForm {
  // (1 + tanh(-u)) / 2 = e / (1 + e) with e = exp(-2u), and 2u = k1 * a + k3 * a^3.
  static constexpr float k1 = 1.59576912f, k3 = 0.0713548163f;

  template <class Math, class V>
  static MSF_INLINE Tail<V> tail(V a) {
    const V a2 = a * a;
    const V e = Math::exp(a * (a2 * -k3 - k1));
    const V head = Math::reciprocal(e + 1.0f), mass = e * head;
    return {mass, mass * head * (a2 * (3 * k3) + k1)};
  }
};

constexpr float kGeluSaturation = 14.0f;  // Both tails are 0 from here on.

template <class Form, class Math, class V>
MSF_INLINE V gelu(V x) {
  const V a = Math::min(Math::abs(x), kGeluSaturation);
  return (x > 0.0f ? x : V{}) - a * Form::template tail<Math>(a).mass;
}

template <class Form, class Math, class V>
MSF_INLINE V gelu_slope(V x) {
  const V a = Math::min(Math::abs(x), kGeluSaturation);
  const Tail<V> tail = Form::template tail<Math>(a);
  const V at_minus_a = tail.mass - a * tail.density;
  return x > 0.0f ? 1.0f - at_minus_a : at_minus_a;
}

}  // namespace msf
