// The arithmetic of one row of logits x, which all backends share. With smoothing e, the target t
// and the weights w give each of the C classes a mass:
//
//   q[c] = w[c] * ((1 - e) * t[c] + e / C)
//   loss = sum(q[c] * (max(x) - x[c])) + sum(q) * log(sum(exp(x - max(x))))
//   dx[c] = dloss * (sum(q) * softmax(x)[c] - q[c])
//
// Distances from the maximum keep their precision, however large the logits are.
#pragma once

#include <math.h>

#include <cfloat>

#include "core/span.h"

namespace msf {

struct RowTarget {
  bool is_ignored;
  int64_t label;  // -1 if there is none, or it is out of range.
  Span probabilities, weight;
  float keep, floor;  // 1 - e and e / C. A label out of range makes the first NaN.

  // Whether any class but the label has mass.
  MSF_INLINE bool is_spread() const { return probabilities || floor != 0; }
};

// A class for each row, or a probability for each logit.
struct Targets {
  Span values, weight;
  int64_t classes;
  const int64_t* ignore_index;
  const float* smoothing;

  MSF_INLINE RowTarget operator[](int64_t row) const {
    const float keep = 1 - *smoothing, floor = *smoothing / classes;
    if (is_float(values.dtype)) return {false, -1, values + row * classes, weight, keep, floor};
    const int64_t label =
        values.dtype == DType::I32 ? values.as<int32_t>()[row] : values.as<int64_t>()[row];
    const bool is_class = 0 <= label && label < classes;
    return {
        label == *ignore_index, is_class ? label : -1, {}, weight, is_class ? keep : NAN, floor};
  }
};

// What the backward pass needs of a row. An ignored one has zeros.
struct RowSummary {
  float max;
  float gain;  // sum(q) / sum(exp(x - max))
  float loss;
  float share;  // Of this loss in the result: 1, or less in a mean.
};

// The sums over a part of a row. Parts merge, so the row is read once.
struct OnlineSoftmax {
  float max = -FLT_MAX;  // Finite, so that a part of nothing but -inf has a sum of 0.
  float sum = 0;         // Of exp(x - max).
  float mass = 0;        // Of q.
  float gap = 0;         // Of q * (max - x).

  // A class without mass costs nothing, even at a logit of -inf.
  static MSF_INLINE float weighted(float q, float distance) { return q == 0 ? 0 : q * distance; }

  MSF_INLINE void raise_to(float higher) {
    if (!(higher > max)) return;
    sum *= expf(max - higher);
    gap += weighted(mass, higher - max);
    max = higher;
  }

  MSF_INLINE void add_mass(float q, float x) {
    mass += q;
    gap += weighted(q, max - x);
  }

  MSF_INLINE void merge(OnlineSoftmax other) {
    raise_to(other.max);
    other.raise_to(max);
    sum += other.sum, mass += other.mass, gap += other.gap;
  }

  MSF_INLINE RowSummary summary() const { return {max, mass / sum, gap + mass * logf(sum), 1}; }
};

}  // namespace msf
