// The harness of multi-tensor ops: runs a rule (core/rule.h) all over a list of entries, in tasks
// of about equal element counts.
#pragma once

#include <array>
#include <utility>

#include "core/multi_tensor.h"
#include "cpu/memory.h"
#include "cpu/output.h"
#include "cpu/pool.h"

namespace msf::cpu {

// In double, where the square of any float32 neither overflows nor vanishes.
class SumOfSquares {
 public:
  MSF_INLINE void add(Vec v) {
    Doubles low, high;
#if defined(__AVX512F__)
    low = _mm512_cvtps_pd(_mm512_castps512_ps256(v));
    high = _mm512_cvtps_pd(_mm512_extractf32x8_ps(v, 1));
#elif defined(__AVX2__)
    low = _mm256_cvtps_pd(_mm256_castps256_ps128(v));
    high = _mm256_cvtps_pd(_mm256_extractf128_ps(v, 1));
#else
    low = Doubles{v[0], v[1]};
    high = Doubles{v[2], v[3]};
#endif
    low_ += low * low;
    high_ += high * high;
  }

  MSF_INLINE double total() const {
    const Doubles both = low_ + high_;
    double sum = 0;
    for (int lane = 0; lane < kLanes / 2; ++lane) sum += both[lane];
    return sum;
  }

 private:
  using Doubles = double __attribute__((vector_size(sizeof(Vec))));
  Doubles low_{}, high_{};
};

// Calls body(0), body(1) and so on, with constants, so that what they index stays in registers.
template <class Body, int... kOperand>
MSF_INLINE void for_each_operand(std::integer_sequence<int, kOperand...>, Body body) {
  (body(std::integral_constant<int, kOperand>{}), ...);
}

// kCommon is the dtype of every operand, or None if they differ.
template <bool kPrefetches, DType kCommon, class Rule, int N, class Keep>
MSF_INLINE void sweep_as(const Rule rule, const Entry<N> entry, Keep keep) {
  constexpr auto operands = std::make_integer_sequence<int, Rule::kCount>();
  const auto span = [&](int operand) {
    const Span own = entry.spans[operand];
    return Span{own.data, kCommon == DType::None ? own.dtype : kCommon};
  };
  for_each_vector(entry.numel, [&](int64_t i, auto count) {
    Vec values[Rule::kCount];
    for_each_operand(operands, [&](auto operand) {
      values[operand] = Vec{};
      if (!Rule::allows(kRead, operand) || !rule.uses(operand)) return;
      if (kPrefetches) prefetch((span(operand) + i).data);
      values[operand] = load(span(operand), i, count);
    });
    call(rule, values);
    for_each_operand(operands, [&](auto operand) {
      if (rule.uses(operand)) keep(operand, values[operand], span(operand), i, count);
    });
  });
}

// For each vector of an entry: loads what the rule reads, applies it, and then calls
// keep(operand, its values, its span, element index, count) for each operand. Where the dtypes
// agree, the loop has no branch on them, which counts once the tensors are in the caches.
template <bool kPrefetches, class Rule, int N, class Keep>
MSF_INLINE void sweep(const Rule rule, const Entry<N> entry, Keep keep) {
  static_assert(Rule::kCount <= N);
  if (!rule.acts()) return;
  const auto all_are = [&](DType dtype) {
    const auto is_one = [&](Span span) { return span.dtype == dtype; };
    return std::all_of(entry.spans, entry.spans + Rule::kCount, is_one);
  };
  if (all_are(DType::F32)) return sweep_as<kPrefetches, DType::F32>(rule, entry, keep);
  if (all_are(DType::F16)) return sweep_as<kPrefetches, DType::F16>(rule, entry, keep);
  if (all_are(DType::BF16)) return sweep_as<kPrefetches, DType::BF16>(rule, entry, keep);
  sweep_as<kPrefetches, DType::None>(rule, entry, keep);
}

// What a rule writes without reading is one Output of `list_numel` elements.
template <class Rule, int N>
__attribute__((flatten)) void update_entry(const Rule rule, const Entry<N> entry,
                                           int64_t list_numel) {
  const auto keep = [&](auto operand, Vec values, Span span, int64_t i, auto count) {
    if (!Rule::allows(kWritten, operand)) return;
    if (Rule::allows(kRead, operand) || span.dtype != DType::F32)
      return store(span, i, values, count);
    Output(span.as<float>(), 1, list_numel).put(i, values, count);
  };
  // On two tensors a rule is too short to gain from prefetching.
  sweep<(Rule::kCount > 2)>(rule, entry, keep);
}

template <class Rule>
using Squares = std::array<double, Rule::kSummed>;

template <class Rule, int N>
__attribute__((flatten)) Squares<Rule> sum_squares_of_entry(const Rule rule, const Entry<N> entry) {
  SumOfSquares sums[Rule::kSummed];
  // Past `count` a load gives zeros, and a rule that is summed must keep them so.
  sweep</*kPrefetches=*/true>(rule, entry, [&](auto operand, Vec values, auto...) {
    if constexpr (operand < Rule::kSummed) sums[operand].add(values);
  });
  Squares<Rule> totals;
  for_each_operand(std::make_integer_sequence<int, Rule::kSummed>(),
                   [&](auto operand) { totals[operand] = sums[operand].total(); });
  return totals;
}

constexpr int64_t kChunkSize = 1 << 15;

// The entries [first, end) of a list, cut up: large ones are split, and small neighbours share a
// task. The cuts depend on the sizes alone, and so do the bits of a sum.
template <int N>
class Chunks {
 public:
  Chunks(const Entries<N>& entries, int64_t first, int64_t end) : first_(first), end_(end) {
    chunks_.reserve(end - first);
    int64_t in_task = kChunkSize;
    for (int64_t tensor = first; tensor < end; ++tensor) {
      for (int64_t begin = 0; begin < entries[tensor].numel; begin += kChunkSize) {
        if (in_task >= kChunkSize) {
          task_starts_.push_back(chunks_.size());
          in_task = 0;
        }
        Entry<N> part = entries[tensor];
        for (Span& span : part.spans) span = span + begin;
        part.numel = std::min(kChunkSize, part.numel - begin);
        chunks_.push_back({tensor, part});
        in_task += part.numel;
        numel_ += part.numel;
      }
    }
    task_starts_.push_back(chunks_.size());
  }

  explicit Chunks(const Entries<N>& entries) : Chunks(entries, 0, entries.size()) {}

  // Calls body(the chunk's number, its entry's number, its part of that entry).
  template <class Body>
  void in_parallel(const Body& body, bool from_the_end = false) const {
    const int64_t tasks = task_starts_.size() - 1;
    parallel_for(tasks, [&](int64_t turn) {
      const int64_t task = from_the_end ? tasks - 1 - turn : turn;
      for (int64_t i = task_starts_[task]; i < task_starts_[task + 1]; ++i) {
        body(i, chunks_[i].tensor, chunks_[i].part);
      }
    });
  }

  // Applies Rule(the entry's number, settings...), and stores what it writes. It starts where a sum
  // of squares ends, because that part is still in the caches.
  template <class Rule, class... Settings>
  void update(const Settings&... settings) const {
    const auto body = [&](int64_t, int64_t tensor, const Entry<N>& part) {
      update_entry(Rule(tensor, settings...), part, numel_);
    };
    in_parallel(body, /*from_the_end=*/true);
  }

  // Stores nothing, and returns for each entry the sums of the squares of what the rule leaves.
  template <class Rule, class... Settings>
  std::vector<Squares<Rule>> sum_squares(const Settings&... settings) const {
    std::vector<Squares<Rule>> of_chunk(chunks_.size()), of_entry(end_ - first_);
    in_parallel([&](int64_t chunk, int64_t tensor, const Entry<N>& part) {
      of_chunk[chunk] = sum_squares_of_entry(Rule(tensor, settings...), part);
    });
    serially([&] {
      for (size_t chunk = 0; chunk < chunks_.size(); ++chunk) {
        Squares<Rule>& sums = of_entry[chunks_[chunk].tensor - first_];
        for (int i = 0; i < Rule::kSummed; ++i) sums[i] += of_chunk[chunk][i];
      }
    });
    return of_entry;
  }

 private:
  struct Chunk {
    int64_t tensor;
    Entry<N> part;
  };

  int64_t first_, end_, numel_ = 0;
  std::vector<Chunk> chunks_;
  std::vector<int64_t> task_starts_;
};

}  // namespace msf::cpu
