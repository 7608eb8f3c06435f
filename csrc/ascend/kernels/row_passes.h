// A row that fits a tile is loaded once, and so are the weights. A wider one is loaded again, tile
// by tile, at each pass.
#pragma once

#include "ascend/kernels/vector_core.h"

namespace msf::ascend {

// The passes that forward and backward share.
class RowPasses {
 protected:
  __aicore__ inline RowPasses(TPipe& pipe, const MsfSpan& x, const MsfSpan& residual, int64_t cols,
                              uint64_t eps)
      : core_(pipe),
        input_(x),
        residual_(residual),
        cols_(cols),
        is_wide_(cols > kTile),
        eps_(setting<float>(eps)),
        x_(core_.allocate()),
        scratch_(core_.allocate()) {}

  __aicore__ inline Floats part(const Floats& tile, int64_t col) const {
    return tile.first(lesser(kTile, cols_ - col));
  }
  __aicore__ inline float total(const Floats& x) { return core_.value(core_.sum(x)); }
  __aicore__ inline float average(float sum) const { return sum / static_cast<float>(cols_); }

  // The sum with a residual is normalised as it is stored, which is what backward reads.
  __aicore__ inline Floats load_input(int64_t col) {
    const Floats x = core_.load(part(x_, col), input_, start_ + col);
    if (residual_.address) {
      x.plus(core_.load(part(scratch_, col), residual_, start_ + col));
      core_.round(x, input_, scratch_);
    }
    return x;
  }

  // Also stores the row to `copy`, if there is one. The mean is in two parts, because one float
  // cannot hold it to within a spread far below it.
  __aicore__ inline void measure(int64_t row, const MsfSpan& copy) {
    start_ = row * cols_;
    float sum = 0, deviations = 0, squares = 0;
    for (int64_t col = 0; col < cols_; col += kTile) {
      const Floats x = load_input(col);
      if (copy.address) core_.store(copy, start_ + col, x);
      sum += total(x);
    }
    mean_ = average(sum);
    for (int64_t col = 0; col < cols_; col += kTile) {
      const Floats x = (is_wide_ ? load_input(col) : part(x_, col)).plus(-mean_);
      deviations += total(x);
      squares += total(part(scratch_, col).mul(x, x));
    }
    correction_ = average(deviations);
    const float variance = average(squares) - correction_ * correction_;
    inverse_std_ = 1 / core_.root((variance < 0 ? 0 : variance) + eps_);
    if (!is_wide_) part(x_, 0).plus(-correction_).times(inverse_std_);
  }

  __aicore__ inline Floats normalized(int64_t col) {
    if (!is_wide_) return part(x_, col);
    return load_input(col).plus(-mean_).plus(-correction_).times(inverse_std_);
  }

  // A tile of a vector that is the same for every row.
  __aicore__ inline Floats shared(const Floats& tile, const MsfSpan& vector, int64_t col,
                                  float absent) {
    return is_wide_ || is_first_row_ ? core_.load_or(part(tile, col), vector, col, absent)
                                     : part(tile, col);
  }

  VectorCore core_;
  const MsfSpan input_, residual_;
  const int64_t cols_;
  const bool is_wide_;
  const float eps_;
  const Floats x_, scratch_;
  bool is_first_row_ = true;
  int64_t start_ = 0;
  float mean_ = 0, correction_ = 0, inverse_std_ = 0;
};

}  // namespace msf::ascend
