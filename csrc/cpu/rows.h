// Splits a matrix into blocks of rows, and sums its columns over them in a fixed order.
#pragma once

#include <algorithm>

#include "core/tensor.h"
#include "cpu/memory.h"
#include "cpu/pool.h"

namespace msf::cpu {

// A task of the first size is just worth waking a thread. One of the second costs nothing to start.
constexpr int64_t kSmallTask = 1 << 12, kLargeTask = 1 << 16;

class RowBlocks {
 public:
  // Rows that are independent give the same bits however they are cut.
  static RowBlocks for_mapping(int64_t rows, int64_t cols) {
    const int64_t share = rows * cols / (4 * thread_count());
    return {rows, rows_holding(std::clamp(share, smallest_task(rows * cols), kLargeTask), cols)};
  }

  // Each block leaves a row of partial sums, so blocks are as tall as 64 threads allow.
  static RowBlocks for_column_sums(int64_t rows, int64_t cols) {
    const int64_t tall = std::max(rows_holding(kLargeTask, cols), int64_t{32});
    const int64_t shared =
        std::min(tall, std::max<int64_t>(rows / 64, std::min<int64_t>(rows / 8, 8)));
    const int64_t least = rows_holding(smallest_task(rows * cols), cols);
    return {rows, std::max({shared, least, ceil_div<int64_t>(rows, 256)})};
  }

  int64_t size() const { return ceil_div(rows_, height_); }

  // Calls body(block, first row, end row).
  template <class Body>
  void in_parallel(const Body& body) const {
    parallel_for(size(), [&](int64_t block) {
      body(block, block * height_, std::min(rows_, (block + 1) * height_));
    });
  }

 private:
  RowBlocks(int64_t rows, int64_t height) : rows_(rows), height_(height) {}

  static int64_t rows_holding(int64_t elements, int64_t cols) {
    return ceil_div(elements, std::max<int64_t>(cols, 1));
  }
  // One thread finishes a small matrix before a second is awake.
  static int64_t smallest_task(int64_t numel) {
    return numel <= kLargeTask ? kLargeTask : kSmallTask;
  }

  int64_t rows_, height_;
};

// Where rows mean nothing. Calls body(first element, count).
template <class Body>
void in_flat_runs(int64_t numel, const Body& body) {
  constexpr int64_t kRun = 64;  // Whole vectors, and whole cache lines.
  RowBlocks::for_mapping(ceil_div(numel, kRun), kRun)
      .in_parallel([&](int64_t, int64_t first, int64_t end) {
        body(first * kRun, std::min(end * kRun, numel) - first * kRun);
      });
}

// One row of partial sums per block, in the op's workspace.
class ColumnSums {
 public:
  static int64_t floats_needed(int64_t rows, int64_t cols) {
    const int64_t blocks = RowBlocks::for_column_sums(rows, cols).size();
    return std::max<int64_t>(blocks, 1) * pitch(cols) + kCacheLine;
  }

  ColumnSums(float* memory, int64_t blocks, int64_t cols) : blocks_(blocks), cols_(cols) {
    const uintptr_t past_line = reinterpret_cast<uintptr_t>(memory) / sizeof(float) % kCacheLine;
    partials_ = memory + (kCacheLine - past_line) % kCacheLine;
  }

  // Zeros, padded to whole vectors.
  float* start(int64_t block) const {
    float* row = partials_ + block * pitch(cols_);
    std::fill_n(row, pitch(cols_), 0.0f);
    return row;
  }

  // Adds them up in the first block's row, and rounds once.
  void finish(Span sums) const {
    if (blocks_ == 0) start(0);
    const int64_t width = pitch(ceil_div(kLargeTask, std::max<int64_t>(blocks_, 1)));
    parallel_for(ceil_div(cols_, width), [&](int64_t task) {
      const int64_t first = task * width, n = std::min(width, cols_ - first);
      float* totals = partials_ + first;
      for (int64_t block = 1; block < blocks_; ++block) {
        const float* row = totals + block * pitch(cols_);
        for (int64_t j = 0; j < n; ++j) totals[j] += row[j];
      }
      for_each_vector(
          n, [&](int64_t j, auto count) { store(sums, first + j, load(totals + j), count); });
    });
  }

 private:
  // Rows start on cache lines, so that no two threads share one.
  static int64_t pitch(int64_t cols) { return ceil_div<int64_t>(cols, kCacheLine) * kCacheLine; }

  float* partials_;
  int64_t blocks_, cols_;
};

}  // namespace msf::cpu
