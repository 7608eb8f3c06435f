#pragma once

#include "core/rule.h"

namespace msf {

struct FiveRule : Operands<kUpdated, kRead, kUpdated, kUpdated, kWritten> {
  float rate;

  template <class Rates>
  MSF_RULE FiveRule(int64_t tensor, const Rates& rates) : rate(value_of(rates, tensor)) {}

  template <class V>
  MSF_RULE void operator()(V& weight, const V& grad, V& sum, V& product, V& copy) const {
    sum += grad * rate;
    product *= grad;
    weight += sum * -rate;
    copy = weight;
  }
};

}  // namespace msf
