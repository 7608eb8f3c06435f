// Matrices in a vector core's buffer, with a row for each query.
#pragma once

#include "ascend/attention_arguments.h"
#include "ascend/kernels/vector_core.h"

namespace msf::ascend {

// The height is a multiple of 8, and the width one of 64.
struct Matrix : Floats {
  int32_t height, width;

  __aicore__ inline Matrix rows(int32_t first, int32_t most) const {
    const int32_t taken = lesser(height - first, most);
    return {{at[first * width], taken * width}, taken, width};
  }
};

__aicore__ inline Matrix shaped(const Floats& x, int32_t height, int32_t width) {
  return {x.first(height * width), height, width};
}

// How many rows pass through the core's queues at a time.
__aicore__ inline int32_t rows_in_tile(int32_t width) { return kTile / width / kBlock * kBlock; }

// Operations between a matrix and one value for each row, or for each column. An instruction takes
// a strip of 64 columns, with a repeat for each row.
class RowOps {
  static_assert(kKeyTile <= kBlock * kBlock * kBlock, "a row is reduced in three rounds");

 public:
  static constexpr int32_t kMostFloats = 2 * kTile;  // In a matrix that is reduced.

  __aicore__ inline explicit RowOps(VectorCore& core)
      : per_block_(core.allocate(kMostFloats / kBlock)),
        row_blocks_(core.allocate(kOwnQueries * kBlock)) {}

  __aicore__ inline void subtract(const Matrix& x, const Floats& per_row) const {
    const BinaryRepeatParams params = spread(x, per_row, pitch(x));
    for (int32_t col = 0; col < x.width; col += kRepeat) {
      Sub(x.at[col], x.at[col], row_blocks_.at, kRepeat, x.height, params);
    }
    x.done();
  }

  __aicore__ inline void multiply(const Matrix& x, const Floats& per_row) const {
    const BinaryRepeatParams params = spread(x, per_row, pitch(x));
    for (int32_t col = 0; col < x.width; col += kRepeat) {
      Mul(x.at[col], x.at[col], row_blocks_.at, kRepeat, x.height, params);
    }
    x.done();
  }

  // x[i][j] = row[j] - per_row[i]
  __aicore__ inline void set_differences(const Matrix& x, const Floats& row,
                                         const Floats& per_row) const {
    const BinaryRepeatParams params = spread(x, per_row, 0);
    for (int32_t col = 0; col < x.width; col += kRepeat) {
      Sub(x.at[col], row.at[col], row_blocks_.at, kRepeat, x.height, params);
    }
    x.done();
  }

  __aicore__ inline void set_every_row(const Matrix& x, const Floats& row) const {
    const UnaryRepeatParams params(1, 1, pitch(x), 0);
    for (int32_t col = 0; col < x.width; col += kRepeat) {
      Muls(x.at[col], row.at[col], 1.0f, kRepeat, x.height, params);
    }
    x.done();
  }

  __aicore__ inline Floats sums(const Floats& to, const Matrix& x) const {
    return reduce<Sum>(to, x);
  }
  __aicore__ inline Floats maxima(const Floats& to, const Matrix& x) const {
    return reduce<Maximum>(to, x);
  }

 private:
  struct Sum {
    static constexpr float kNeutral = 0;
    __aicore__ static inline void of_blocks(const Floats& to, const Floats& x, int32_t repeats,
                                            int32_t length) {
      BlockReduceSum(to.at, x.at, repeats, length, 1, 1, length / kBlock);
    }
  };
  struct Maximum {
    static constexpr float kNeutral = -__builtin_inff();
    __aicore__ static inline void of_blocks(const Floats& to, const Floats& x, int32_t repeats,
                                            int32_t length) {
      BlockReduceMax(to.at, x.at, repeats, length, 1, 1, length / kBlock);
    }
  };

  // Each round leaves one value of eight, at a cycle a repeat, where WholeReduce takes seven. The
  // second gives each row a block, and leaves the end of it alone if the row is short.
  template <class Op>
  __aicore__ inline Floats reduce(const Floats& to, const Matrix& x) const {
    Op::of_blocks(per_block_, x, x.count / kRepeat, kRepeat);
    row_blocks_.first(x.height * kBlock).fill(Op::kNeutral);
    Op::of_blocks(row_blocks_, per_block_, x.height, x.width / kBlock);
    row_blocks_.done();
    Op::of_blocks(to, row_blocks_, x.height / kBlock, kRepeat);
    return to.first(x.height).done();
  }

  __aicore__ static inline uint8_t pitch(const Matrix& x) { return x.width / kBlock; }

  // Fills a block with each row's value, which a stride of 0 then repeats along the row.
  __aicore__ inline BinaryRepeatParams spread(const Matrix& x, const Floats& per_row,
                                              uint8_t source_pitch) const {
    Brcb(row_blocks_.at, per_row.at, x.height / kBlock, BrcbRepeatParams(1, 8));
    row_blocks_.done();
    return BinaryRepeatParams(1, 1, 0, pitch(x), source_pitch, 1);
  }

  const Floats per_block_, row_blocks_;
};

}  // namespace msf::ascend
