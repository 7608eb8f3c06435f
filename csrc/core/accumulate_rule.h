// sum += grad * min(1, clip_norm / norm), unless the norm is infinite or NaN.
#pragma once

#include "core/clip_rule.h"

namespace msf {

struct AccumulateRule : Operands<kUpdated, kRead> {
  float factor;
  bool is_finite;

  template <class Norm, class Number>
  MSF_RULE AccumulateRule(int64_t tensor, const Norm& norm, const Number& clip_norm)
      : factor(ClipRule(tensor, norm, clip_norm).factor), is_finite(is_amount(value_of(norm))) {}

  MSF_RULE bool acts() const { return is_finite; }

  template <class V>
  MSF_RULE void operator()(V& sum, const V& grad) const {
    sum += grad * factor;
  }
};

}  // namespace msf
