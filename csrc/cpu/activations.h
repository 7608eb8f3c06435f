// The activations of Dense: each has value(z) and backward(z, dy).
#pragma once

#include "core/gelu_rule.h"
#include "core/options.h"
#include "core/tensor.h"
#include "cpu/simd.h"

namespace msf::cpu {

// What gelu_rule.h needs.
struct Math {
  static MSF_INLINE Vec abs(Vec v) { return bit_cast<Vec>(bit_cast<Bits>(v) & 0x7fffffff); }
  static MSF_INLINE Vec min(Vec v, float limit) { return cpu::min(splat(limit), v); }
  static MSF_INLINE Vec reciprocal(Vec v) { return 1.0f / v; }
  static MSF_INLINE Vec exp(Vec v) { return exp_nonpositive(v); }
};

template <class Form>
struct GeluOf {
  static MSF_INLINE Vec value(Vec z) { return gelu<Form, Math>(z); }
  static MSF_INLINE Vec backward(Vec z, Vec dy) { return dy * gelu_slope<Form, Math>(z); }
};

struct Relu {
  static MSF_INLINE Vec value(Vec z) { return max(Vec{}, z); }
  static MSF_INLINE Vec backward(Vec z, Vec dy) { return z > 0.0f ? dy : Vec{}; }
};

// z * sigmoid(z). Like GELU it follows from the tail sigmoid(-|z|), which cannot overflow.
struct Silu {
  static constexpr float kSaturation = 100;

  static MSF_INLINE Vec tail(Vec a) {
    const Vec e = exp_nonpositive(-a);
    return e / (1.0f + e);
  }
  static MSF_INLINE Vec value(Vec z) {
    const Vec a = Math::min(Math::abs(z), kSaturation);
    return (z > 0.0f ? z : Vec{}) - a * tail(a);
  }
  static MSF_INLINE Vec backward(Vec z, Vec dy) {
    const Vec a = Math::min(Math::abs(z), kSaturation), mass = tail(a);
    const Vec at_minus_a = mass - a * mass * (1.0f - mass);
    return dy * (z > 0.0f ? 1.0f - at_minus_a : at_minus_a);
  }
};

template <class Body>
void with_activation(int64_t activation, Body body) {
  switch (activation) {
    case kGelu:
      return body(GeluOf<ErfForm>());
    case kGeluTanh:
      return body(GeluOf<TanhForm>());
    case kRelu:
      return body(Relu());
    case kSilu:
      return body(Silu());
  }
  require(false, "activation", "must be from 0 to 3");
}

}  // namespace msf::cpu
