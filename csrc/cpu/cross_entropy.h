// The passes over a row of logits, for cross-entropy with and without a dense layer before it.
#pragma once

#include "core/cross_entropy.h"
#include "cpu/memory.h"

namespace msf::cpu {

inline float value_at(Span values, int64_t i) { return load(values, i, 1)[0]; }

inline void clear(Span values, int64_t n) {
  if (n > 0) std::memset(values.data, 0, n * size_of(values.dtype));
}

inline float label_weight(const RowTarget& target) {
  return target.weight && target.label >= 0 ? value_at(target.weight, target.label) : 1;
}

// q, less what a label adds to its own class.
template <class Count>
MSF_INLINE Vec spread_mass(const RowTarget& target, int64_t i, Count count) {
  Vec q = splat(target.floor);
  if (target.probabilities) q += target.keep * load(target.probabilities, i, count);
  return target.weight ? q * load(target.weight, i, count) : zero_beyond(q, count);
}

template <class T>
float largest(const T* x, int64_t n) {
  const Vec lowest = splat(-FLT_MAX);
  Vec highest[kChains] = {lowest, lowest, lowest, lowest};
  for_each_vector_chained(n, [&](int64_t i, auto count, int chain) {
    const Vec v = load(x + i, count);
    highest[chain] = max(count == kLanes             ? v
                         : lane_index() < int{count} ? v
                                                     : lowest,
                         highest[chain]);
  });
  const Vec all = max(max(highest[0], highest[1]), max(highest[2], highest[3]));
  float result = all[0];
  for (int lane = 1; lane < kLanes; ++lane) result = std::max(result, all[lane]);
  return result;
}

// Each block is read from memory for its maximum, and from the first cache for its sums.
template <class T>
RowSummary summarize(const T* x, int64_t classes, const RowTarget target) {
  constexpr int64_t kBlock = 2048;
  OnlineSoftmax row;
  for (int64_t first = 0; first < classes; first += kBlock) {
    const T* block = x + first;
    const int64_t n = std::min(kBlock, classes - first);
    row.raise_to(largest(block, n));
    const float top = row.max;
    ChainedSum sum;
    for_each_vector_chained(n, [&](int64_t i, auto count, int chain) {
      prefetch(block + i, kBlock * sizeof(T));
      sum[chain] += zero_beyond(exp_nonpositive(load(block + i, count) - top), count);
    });
    row.sum += sum.total();
    if (!target.is_spread()) continue;
    ChainedSum mass, gap;
    for_each_vector_chained(n, [&](int64_t i, auto count, int chain) {
      const Vec q = spread_mass(target, first + i, count);
      mass[chain] += q;
      gap[chain] += q == 0 ? Vec{} : q * (top - load(block + i, count));
    });
    row.mass += mass.total(), row.gap += gap.total();
  }
  if (target.label >= 0) {
    row.add_mass(target.keep * label_weight(target), load(x + target.label, 1)[0]);
  }
  return row.summary();
}

// Calls put(class, dx, lanes) for `n` classes from `first` on. It may write over x.
template <class T, class Put>
void differentiate(const T* x, int64_t first, int64_t n, const RowTarget target,
                   const RowSummary summary, float dloss, const Put put) {
  const float gain = dloss * summary.gain;
  const bool is_spread = target.is_spread();
  const auto gradient = [&](int64_t i, auto count) {
    const Vec pull = gain * exp_nonpositive(load(x + i, count) - summary.max);
    return is_spread ? pull - dloss * spread_mass(target, i, count) : pull;
  };
  const bool has_label = first <= target.label && target.label < first + n;
  const Vec at_label =
      has_label ? gradient(target.label, 1) - dloss * target.keep * label_weight(target) : Vec{};
  for_each_vector(n, [&](int64_t i, auto count) {
    prefetch(x + first + i);
    put(first + i, gradient(first + i, count), count);
  });
  if (has_label) put(target.label, at_label, 1);
}

void require_labels_in_range(const Targets& targets, int64_t rows);

// From the summaries to the result. For a mean it also sets their shares.
void finish_losses(const Losses& losses, const Targets& targets, int64_t rows);

inline float row_gradient(const LossGradients& upstream, int64_t row) {
  return value_at(upstream.dloss, row * upstream.step) * upstream.summaries[row].share;
}

}  // namespace msf::cpu
