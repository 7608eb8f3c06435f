// y = x * clip_norm / max(norm, clip_norm).
#pragma once

#include "core/rule.h"

namespace msf {

struct ClipRule : Operands<kRead, kWritten> {
  float factor;

  // A NaN norm gives a NaN factor, so that a diverged step stays visible.
  template <class Norm, class Number>
  MSF_RULE ClipRule(int64_t, const Norm& given_norm, const Number& clip_norm) {
    const auto norm = value_of(given_norm);
    const float limit = value_of(clip_norm);
    factor = !is_limit(limit) ? kNaN : norm <= limit ? 1.0f : static_cast<float>(limit / norm);
  }

  template <class V>
  MSF_RULE void operator()(const V& x, V& y) const {
    y = x * factor;
  }
};

}  // namespace msf
