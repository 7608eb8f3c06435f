// The arithmetic of GELU, written once for scalars and SIMD vectors. Ascend shares the
// polynomials, which keep to the statements that rule.h allows on a tile.
//
// gelu(x) = x * cdf(x). Both forms of cdf are symmetric, so all follows from the tail cdf(-|x|).
// Working there avoids the cancellation in 1 + erf(x) and 1 + tanh(x) for negative x, and the tail
// underflows to an exact 0, which gives the right limits at infinity.
//
// `Math` supplies abs(v), min(v, limit) that keeps a NaN, reciprocal(v), and exp(v) for v <= 0.
#pragma once

#include "core/rule.h"

namespace msf {

template <class V>
struct Tail {
  V mass;     // cdf(-a)
  V density;  // cdf'(a)
};

// p = (p + c) * x, for each coefficient in turn.
template <class V, class... Coefficients>
MSF_RULE void horner(V& p, const V& x, Coefficients... c) {
  ((p += c, p *= x), ...);
}

struct ErfForm {
  // A minimax fit of cdf(-a) * exp(a^2 / 2) on [0, 14], with a relative error of 2e-7.
  // In float32 it adds up to exactly 0.5 at a = 0.
  static constexpr float kShrink = 0.3f, c1 = 0.119629302f, c2 = 0.120753905f, c3 = 0.0999138015f,
                         c4 = 0.128560637f, c5 = -0.0536818413f, c6 = 0.206351632f,
                         c7 = -0.157202244f, c8 = 0.0356747918f;
  static constexpr float kPeak = 0.39894228f;

  // fit = c1 * t + ... + c8 * t^8, for t = 1 / (1 + kShrink * a).
  template <class V>
  static MSF_RULE void set_fit(V& fit, const V& t) {
    fit = t * c8;
    horner(fit, t, c7, c6, c5, c4, c3, c2, c1);
  }

  template <class Math, class V>
  static MSF_INLINE Tail<V> tail(V a) {
    V fit;
    set_fit(fit, Math::reciprocal(a * kShrink + 1.0f));
    const V bell = Math::exp(a * a * -0.5f);
    return {fit * bell, bell * kPeak};
  }
};

struct TanhForm {
  // (1 + tanh(-u)) / 2 = e / (1 + e) with e = exp(-2u), and 2u = k1 * a + k3 * a^3.
  static constexpr float k1 = 1.59576912f, k3 = 0.0713548163f;

  // exponent = -2u.
  template <class V>
  static MSF_RULE void set_exponent(V& exponent, const V& a, const V& a_squared) {
    exponent = a_squared * -k3;
    horner(exponent, a, -k1);
  }

  // slope = the derivative of 2u.
  template <class V>
  static MSF_RULE void set_slope(V& slope, const V& a_squared) {
    slope = a_squared * (3 * k3);
    slope += k1;
  }

  template <class Math, class V>
  static MSF_INLINE Tail<V> tail(V a) {
    V exponent, slope;
    set_exponent(exponent, a, a * a);
    set_slope(slope, a * a);
    const V e = Math::exp(exponent);
    const V head = Math::reciprocal(e + 1.0f), mass = e * head;
    return {mass, mass * head * slope};
  }
};

constexpr float kGeluSaturation = 15.0f;  // Both tails are 0 from here on, even with denormals.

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
