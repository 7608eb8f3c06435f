// Cuts a list of tensors into tasks of about equal element counts.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/memory.h"
#include "cpu/pool.h"

namespace msf::cpu {

// A piece of one tensor. `index` counts chunks across the list, and places partial results.
struct Chunk {
  int64_t index, tensor, begin, numel;
};

class Chunks {
 public:
  static constexpr int64_t kSize = 1 << 15;

  // Large tensors are split, and small neighbours share a task.
  template <class Tensor>
  Chunks(const std::vector<Tensor>& tensors, int64_t first, int64_t end) {
    int64_t in_task = kSize;
    for (int64_t t = first; t < end; ++t) {
      for (int64_t begin = 0; begin < tensors[t].numel; begin += kSize) {
        if (in_task >= kSize) {
          task_starts_.push_back(size());
          in_task = 0;
        }
        chunks_.push_back({size(), t, begin, std::min(kSize, tensors[t].numel - begin)});
        in_task += chunks_.back().numel;
      }
    }
    task_starts_.push_back(size());
  }

  template <class Tensor>
  explicit Chunks(const std::vector<Tensor>& tensors) : Chunks(tensors, 0, tensors.size()) {}

  int64_t size() const { return chunks_.size(); }
  auto begin() const { return chunks_.begin(); }
  auto end() const { return chunks_.end(); }

  template <class Body>
  void in_parallel(const Body& body) const {
    parallel_for(task_starts_.size() - 1, [&](int64_t task) {
      for (int64_t i = task_starts_[task]; i < task_starts_[task + 1]; ++i) body(chunks_[i]);
    });
  }

 private:
  std::vector<Chunk> chunks_;
  std::vector<int64_t> task_starts_;
};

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

}  // namespace msf::cpu
