// Splits a matrix into blocks of rows, and sums its columns over them in a fixed order.
#pragma once

#include <algorithm>

#include "core/tensor.h"
#include "cpu/memory.h"
#include "cpu/pool.h"

namespace msf::cpu {

constexpr int64_t kTaskElements = 1 << 16;  // Enough work to be worth waking a thread.

class RowBlocks {
 public:
  static RowBlocks for_mapping(int64_t rows, int64_t cols) {
    return {rows, ceil_div(kTaskElements, std::max<int64_t>(cols, 1))};
  }

  // Each block leaves a row of partial sums, so there are few blocks and they are tall.
  static RowBlocks for_column_sums(int64_t rows, int64_t cols) {
    const int64_t tall = std::min<int64_t>(32, ceil_div<int64_t>(rows, 8));
    return {rows, std::max({for_mapping(rows, cols).height_, tall, ceil_div<int64_t>(rows, 256)})};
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
  int64_t rows_, height_;
};

// One row of partial sums per block, in the op's workspace.
class ColumnSums {
 public:
  static int64_t floats_needed(int64_t rows, int64_t cols) {
    const int64_t blocks = RowBlocks::for_column_sums(rows, cols).size();
    return std::max<int64_t>(blocks, 1) * pitch(cols) + kLine;
  }

  ColumnSums(float* memory, int64_t blocks, int64_t cols) : blocks_(blocks), cols_(cols) {
    const uintptr_t past_line = reinterpret_cast<uintptr_t>(memory) / sizeof(float) % kLine;
    partials_ = memory + (kLine - past_line) % kLine;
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
    const int64_t width = pitch(ceil_div(4 * kTaskElements, std::max<int64_t>(blocks_, 1)));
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
  static constexpr int64_t kLine = 16;
  static int64_t pitch(int64_t cols) { return ceil_div(cols, kLine) * kLine; }

  float* partials_;
  int64_t blocks_, cols_;
};

}  // namespace msf::cpu
