// shadow += rate * (param - shadow), where rate = 1 - decay.
//
// A rate of 1 copies exactly, and 0 touches nothing. Integers cannot be averaged, so any rate but 0
// copies them.
#pragma once

#include "core/copy.h"

namespace msf {

// It needs a temporary, so Ascend has its own.
struct EmaRule : Operands<kUpdated, kRead> {
  float rate;

  MSF_INLINE EmaRule(int64_t, const float* given_rate)
      : rate(is_share(*given_rate) ? *given_rate : kNaN) {}

  MSF_INLINE bool acts() const { return rate != 0; }

  template <class V>
  MSF_INLINE void operator()(V& shadow, const V& param) const {
    V scratch;
    follow(shadow, param, rate, scratch);
  }
};

struct EmaUpdate {
  Pairs pairs;
  const float* rate;

  explicit EmaUpdate(Arguments& args) {
    const int64_t length = args.list_length(/*lists=*/2, /*others=*/2);
    const List shadows = args.next_list("shadows", length);
    pairs = Pairs(shadows, args.next_list("params", length));
    rate = args.next("rate").number();
    args.next("workspace");  // An op must have an output.
  }

  static Shape output_shapes(InputShapes) { return workspace_shape(0); }

  Copy copy_of_integers() const { return {pairs.integers, rate}; }
};

namespace backend {
void run(const EmaUpdate& problem, void* stream);
}

}  // namespace msf
