// The activations of options.h, for scalars and SIMD vectors: each has value(z) and
// backward(z, dy). `Math` supplies what gelu_rule.h needs, and divide(a, b).
#pragma once

#include "core/gelu_rule.h"
#include "core/options.h"

namespace msf {

template <class Form, class Math, class V>
struct GeluOf {
  static MSF_INLINE V value(V z) { return gelu<Form, Math>(z); }
  static MSF_INLINE V backward(V z, V dy) { return dy * gelu_slope<Form, Math>(z); }
};

template <class V>
struct Relu {
  static MSF_INLINE V value(V z) { return z < 0.0f ? V{} : z; }
  static MSF_INLINE V backward(V z, V dy) { return z > 0.0f ? dy : V{}; }
};

// z * sigmoid(z). Like GELU it follows from the tail sigmoid(-|z|), which cannot overflow.
template <class Math, class V>
struct Silu {
  static constexpr float kSaturation = 110;  // The tail is 0 from here on, even with denormals.

  static MSF_INLINE V tail(V a) {
    const V e = Math::exp(-a);
    return Math::divide(e, 1.0f + e);
  }
  static MSF_INLINE V value(V z) {
    const V a = Math::min(Math::abs(z), kSaturation);
    return (z > 0.0f ? z : V{}) - a * tail(a);
  }
  static MSF_INLINE V backward(V z, V dy) {
    const V a = Math::min(Math::abs(z), kSaturation), mass = tail(a);
    const V at_minus_a = mass - a * mass * (1.0f - mass);
    return dy * (z > 0.0f ? 1.0f - at_minus_a : at_minus_a);
  }
};

// Calls body(the activation).
template <class Math, class V, class Body>
MSF_INLINE void with_activation_on(int64_t activation, Body body) {
  if (activation == kGelu) return body(GeluOf<ErfForm, Math, V>());
  if (activation == kGeluTanh) return body(GeluOf<TanhForm, Math, V>());
  if (activation == kRelu) return body(Relu<V>());
  return body(Silu<Math, V>());
}

}  // namespace msf
