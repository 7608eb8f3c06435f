// The activations of core/activation_rule.h, on vectors.
#pragma once

#include "core/activation_rule.h"
#include "core/tensor.h"
#include "cpu/simd.h"

namespace msf::cpu {

struct Math {
  static MSF_INLINE Vec abs(Vec v) { return bit_cast<Vec>(bit_cast<Bits>(v) & 0x7fffffff); }
  static MSF_INLINE Vec min(Vec v, float limit) { return cpu::min(splat(limit), v); }
  static MSF_INLINE Vec reciprocal(Vec v) { return 1.0f / v; }
  static MSF_INLINE Vec divide(Vec a, Vec b) { return a / b; }
  static MSF_INLINE Vec exp(Vec v) { return exp_nonpositive(v); }
};

template <class Body>
void with_activation(int64_t activation, Body body) {
  require(activation >= kGelu && activation <= kSilu, "activation", "must be from 0 to 3");
  with_activation_on<Math, Vec>(activation, body);
}

}  // namespace msf::cpu
