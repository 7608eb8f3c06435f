// target = source, in the target's dtype, unless the condition is 0.
#pragma once

#include "core/rule.h"

namespace msf {

struct CopyRule : Operands<kWritten, kRead> {
  bool is_due;

  template <class Number>
  MSF_RULE CopyRule(int64_t, const Number& condition) : is_due(value_of(condition) != 0) {}

  MSF_RULE bool acts() const { return is_due; }

  template <class V>
  MSF_RULE void operator()(V& target, const V& source) const {
    target = source;
  }
};

}  // namespace msf
