// LayerNorm works on as many rows at once as fit a tile. They are loaded once, and so are the
// weights. A row wider than kTile is loaded again, tile by tile, at each pass.
#pragma once

#include "ascend/kernels/row_tile.h"

namespace msf::ascend {

// The passes that forward and backward share.
class RowPasses {
 protected:
  // A tile has up to `capacity` floats.
  __aicore__ inline RowPasses(TPipe& pipe, const MsfSpan& x, const MsfSpan& residual, int64_t cols,
                              uint64_t eps, int32_t capacity)
      : core_(pipe),
        input_(x),
        residual_(residual),
        cols_(cols),
        is_wide_(cols > kTile),
        pitch_(VectorCore::pitch_of(x, lesser(cols, kTile))),
        most_rows_(is_wide_ ? 1
                            : lesser(kMostRows, lesser(capacity, VectorCore::most_of(x)) / pitch_)),
        eps_(setting<float>(eps)),
        sums_(core_, most_rows_, pitch_),
        mean_(core_, most_rows_),
        correction_(core_, most_rows_),
        inverse_std_(core_, most_rows_),
        col_counts_(core_.allocate(most_rows_).fill(static_cast<float>(cols))),
        x_(allocate_tile()),
        scratch_(allocate_tile()) {}

  __aicore__ inline Floats allocate_tile() { return core_.allocate_staggered(most_rows_ * pitch_); }
  __aicore__ inline Floats allocate_row() { return core_.allocate_staggered(pitch_); }

  __aicore__ inline int32_t width_at(int64_t col) const { return lesser(kTile, cols_ - col); }
  __aicore__ inline RowTile part(const Floats& tile, int64_t col) const {
    return {tile.at, rows_, width_at(col), pitch_};
  }

  __aicore__ inline RowTile load(const Floats& tile, const MsfSpan& from, int64_t col) {
    core_.load(tile, in_memory(from, col));
    return part(tile, col);
  }
  __aicore__ inline void store(const MsfSpan& to, int64_t col, const RowTile& from) {
    core_.store(in_memory(to, col), from.all());
  }

  // A tile of a vector that is the same for every row.
  __aicore__ inline RowOperand shared(const Floats& row, const MsfSpan& vector, int64_t col,
                                      float absent) {
    if (is_wide_ || is_first_) core_.load_or(row.first(width_at(col)), vector, col, absent);
    return per_column(row);
  }

  // Turns sums along the rows into means.
  __aicore__ inline void average(const PerRow& sums) const {
    sums.values.div(sums.values, col_counts_);
    sums.spread();
  }

  // Takes the next rows of `share`, and also stores them to `copy`, if there is one. The mean is in
  // two parts, because one float cannot hold it to within a spread far below it.
  __aicore__ inline void measure(const Share& share, int64_t row, const MsfSpan& copy) {
    start_ = row * cols_, rows_ = lesser(most_rows_, share.end - row);
    is_first_ = row == share.begin;
    for (int64_t col = 0; col < cols_; col += kTile) {
      const RowTile x = load_input(col);
      if (copy.address) store(copy, col, x);
      sums_.add(mean_.values, x, col == 0);
    }
    average(mean_);
    const Floats& variance = inverse_std_.values;
    for (int64_t col = 0; col < cols_; col += kTile) {
      const RowTile x = is_wide_ ? load_input(col) : part(x_, col), squares = part(scratch_, col);
      sums_.add(correction_.values, x.minus(mean_.per_row()), col == 0);
      squares.all().mul(x.all(), x.all());
      sums_.add(variance, squares, col == 0);
    }
    average(correction_);
    const Floats spare = scratch_.first(most_rows_);
    variance.div(variance, col_counts_)
        .sub(variance, spare.mul(correction_.values, correction_.values));
    // Rounding may leave it just below 0. Abs mends that and keeps a NaN.
    const Floats deviation = variance.sqrt(variance.abs(variance).plus(eps_));
    inverse_std_.values.div(spare.fill(1), deviation);
    inverse_std_.spread();
    if (!is_wide_) finish(part(x_, 0));
  }

  __aicore__ inline RowTile normalized(int64_t col) {
    return is_wide_ ? finish(load_input(col).minus(mean_.per_row())) : part(x_, col);
  }

  VectorCore core_;
  const MsfSpan input_, residual_;
  const int64_t cols_;
  const bool is_wide_;
  const int32_t pitch_, most_rows_;
  const float eps_;
  const RowSums sums_;
  const PerRow mean_, correction_, inverse_std_;
  const Floats col_counts_, x_, scratch_;
  bool is_first_ = true;  // Of the rows in hand, like the next two.
  int64_t start_ = 0;
  int32_t rows_ = 0;

 private:
  // Rows without padding move as one.
  __aicore__ inline Rows in_memory(const MsfSpan& matrix, int64_t col) const {
    const MsfSpan first = offset(matrix, start_ + col);
    if (cols_ == pitch_) return {first, 0, 1, rows_ * pitch_};
    return {first, cols_, rows_, width_at(col)};
  }

  // The sum with a residual is normalised as it is stored, which is what backward reads.
  __aicore__ inline RowTile load_input(int64_t col) {
    const RowTile x = load(x_, input_, col);
    if (residual_.address) {
      x.all().plus(load(scratch_, residual_, col).all());
      core_.round(x.all(), input_, scratch_);
    }
    return x;
  }

  __aicore__ inline RowTile finish(const RowTile& centered) const {
    return centered.minus(correction_.per_row()).times(inverse_std_.per_row());
  }
};

}  // namespace msf::ascend
