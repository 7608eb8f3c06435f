// A rule is the arithmetic of a multi-tensor op, for one element of each of its tensors:
//
//   struct Decay : Operands<kUpdated, kRead> {
//     float rate;
//     MSF_RULE Decay(int64_t tensor, const float* given_rate) : rate(value_of(given_rate)) {}
//     template <class V>
//     MSF_RULE void operator()(V& weight, const V& grad) const { weight += grad * -rate; }
//   };
//
// Each backend's harness constructs it on the device for each entry of the list, loads what it
// reads, and stores what it writes. V is a float on CUDA, a SIMD vector on CPU and a whole tile on
// Ascend. A tile has no temporaries, so a rule that Ascend shares keeps to these statements, for
// tiles x, y, z and a float a:  x = y;  x = y * a;  x += y * a;  x += a;  x *= y;  x *= a;
// x = y / z;  and the functions take_root and follow.
#pragma once

#ifndef __aicore__
#include <math.h>
#endif

#include "core/span.h"

// Marks code that all three backends run.
#ifdef __aicore__
#define MSF_RULE __aicore__ inline
#else
#define MSF_RULE MSF_INLINE
#endif

namespace msf {

enum Access { kRead = 1, kWritten = 2, kUpdated = kRead | kWritten };

template <Access... kAccess>
struct Operands {
  static constexpr int kCount = sizeof...(kAccess);

  static MSF_RULE bool allows(Access wanted, int operand) {
    int i = 0;
    return ((i++ == operand && (kAccess & wanted) != 0) || ...);
  }

  // A rule that hides this with false leaves its tensors alone.
  MSF_RULE bool acts() const { return true; }

  // Likewise for one operand, which is then neither loaded nor stored.
  MSF_RULE bool uses(int) const { return true; }

  // A sum of squares takes the first operands.
  static constexpr int kSummed = kCount < 2 ? kCount : 2;
};

// Calls rule(values[0], values[1], ...).
template <class Rule, class V, class... Taken>
MSF_RULE void call(const Rule& rule, V* values, Taken&... taken) {
  if constexpr (sizeof...(Taken) == Rule::kCount) {
    rule(taken...);
  } else {
    call(rule, values + 1, taken..., *values);
  }
}

#ifndef __aicore__  // Ascend has its own, in floats.h.

template <class V>
MSF_RULE void take_root(V& x) {
  if constexpr (sizeof(V) == sizeof(float)) {
    x = sqrtf(x);
  } else {
    V roots = x;  // Indexing an operand itself would keep them all out of registers.
    for (unsigned lane = 0; lane < sizeof(V) / sizeof(float); ++lane)
      roots[lane] = sqrtf(roots[lane]);
    x = roots;
  }
}

// shadow += rate * (x - shadow). A rate of 1 copies exactly. A constant infinity, as in a mask that
// a model keeps, stays one.
template <class V>
MSF_RULE void follow(V& shadow, const V& x, float rate, V& scratch) {
  if (rate == 1) {
    shadow = x;
  } else {
    scratch = x - shadow;
    shadow = shadow == x ? shadow : shadow + scratch * rate;
  }
}

#endif

// One value for all tensors (stride 0), or one each.
struct PerTensor {
  const float* values;
  int stride;
};

// How a rule reads a setting. Ascend has overloads of its own.
template <class T>
MSF_RULE T value_of(const T* setting) {
  return *setting;
}
MSF_RULE float value_of(const PerTensor& setting, int64_t tensor) {
  return setting.values[tensor * setting.stride];
}
MSF_RULE bool is_given(const float* setting) { return setting != nullptr; }

// One for each tensor of a list, or null where all are 1.
struct TrustRatios {
  const float* values;

  MSF_RULE float operator[](int64_t tensor) const { return values ? values[tensor] : 1; }
};

// The ranges of settings. A CPU kernel refuses a value outside. On a device only the rule can read
// it, and gives NaN.
constexpr float kNaN = __builtin_nanf(""), kSmallest = 0x1p-126f, kLargest = 0x1.fffffep127f;
MSF_RULE bool is_share(float value) { return value >= 0 && value <= 1; }
MSF_RULE bool is_amount(float value) { return value >= 0 && value <= kLargest; }
MSF_RULE bool is_limit(float value) { return value >= kSmallest; }  // It may be infinite.
MSF_RULE bool is_divisor(float value) { return is_limit(value) && is_amount(value); }

// Leaves one tensor as it is, for the harness to sum its squares.
struct Unchanged : Operands<kRead> {
  MSF_RULE explicit Unchanged(int64_t) {}
  template <class V>
  MSF_RULE void operator()(const V&) const {}
};

}  // namespace msf
