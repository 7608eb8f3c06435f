// Several rows in a vector core's buffer, and arithmetic between them and a value for each row or
// for each column. No value passes through the scalar unit, which so never waits.
#pragma once

#include "ascend/kernels/vector_core.h"

namespace msf::ascend {

constexpr int32_t kMostRows = kRepeat;

// Where an operand keeps what belongs to a row, and to a chunk of 64 columns. Steps are in blocks.
struct RowOperand {
  LocalTensor<float> at;
  int32_t row_step, chunk_step;
  uint8_t block_step;

  __aicore__ inline LocalTensor<float> from(int32_t row, int32_t chunk) const {
    return at[(row * row_step + chunk * chunk_step) * kBlock];
  }
  __aicore__ inline uint8_t repeat_step(bool is_down) const {
    return is_down ? row_step : chunk_step;
  }
};

__aicore__ inline RowOperand per_column(const Floats& values) { return {values.at, 0, kBlock, 1}; }

// A value for each row. An instruction can repeat a block but not a float, so `spread` fills one
// block with each.
struct PerRow {
  Floats values, blocks;

  __aicore__ inline PerRow(VectorCore& core, int32_t rows)
      : values(core.allocate(rows)), blocks(core.allocate(round_up(rows, kBlock) * kBlock)) {}

  __aicore__ inline void spread() const {
    Brcb(blocks.at, values.at, tiles_in(values.count, kBlock), BrcbRepeatParams(1, kBlock));
    blocks.done();
  }
  __aicore__ inline RowOperand per_row() const { return {blocks.at, 1, 0, 0}; }
};

// Rows start `pitch` floats apart, on a block. What lies between them is garbage.
struct RowTile {
  using Self = const RowTile&;
  LocalTensor<float> at;
  int32_t rows, width, pitch;

  __aicore__ inline Floats all() const { return {at, (rows - 1) * pitch + width}; }

  __aicore__ inline Self minus(const RowOperand& b) const {
    return apply<Op::Sub>(self(), self(), b);
  }
  __aicore__ inline Self times(const RowOperand& b) const { return mul(*this, b); }
  __aicore__ inline Self mul(Self a, const RowOperand& b) const {
    return apply<Op::Mul>(self(), a.self(), b);
  }
  __aicore__ inline Self times_plus(const RowOperand& a, const RowOperand& b) const {
    return apply<Op::MulAdd>(self(), a, b);
  }

  // An eighth as wide: the sum of each block.
  __aicore__ inline RowTile block_sums(const Floats& to) const {
    const int32_t blocks = tiles_in(width, kBlock);
    const RowTile sums{to.at, rows, blocks, round_up(blocks, kBlock)};
    const bool is_one_run = width == pitch && width % kRepeat == 0;
    const RowTile source = is_one_run ? RowTile{at, 1, rows * width, 0} : *this;
    source.apply<Op::SumBlocks>({to.at, sums.pitch / kBlock, 1, 1}, self(), self());
    return sums;
  }

  // Adds up the rows as a tree, in place.
  __aicore__ inline Floats column_sums() const {
    for (int32_t left = rows; left > 1; left -= left / 2) {
      const Floats low = RowTile{at, left / 2, width, pitch}.all();
      low.plus({at[(left - left / 2) * pitch], low.count});
    }
    return {at, width};
  }

 private:
  enum class Op { Sub, Mul, MulAdd, SumBlocks };

  // What one instruction covers. Its repeats go down the rows or along one.
  struct Run {
    int32_t row, chunk, lanes, repeats;
    bool is_down;
  };

  __aicore__ inline RowOperand self() const { return {at, pitch / kBlock, kBlock, 1}; }

  // In the direction that takes fewer instructions. A tile that goes down is narrow enough for its
  // pitch to fit the 8 bits of a step.
  template <Op kOp>
  __aicore__ inline Self apply(const RowOperand& to, const RowOperand& a,
                               const RowOperand& b) const {
    const int32_t whole = width / kRepeat, rest = width % kRepeat;
    if (whole < (rest > 0 ? 2 * rows : rows)) {
      for (int32_t chunk = 0; chunk < whole; ++chunk)
        issue<kOp>({0, chunk, kRepeat, rows, true}, to, a, b);
      if (rest > 0) issue<kOp>({0, whole, rest, rows, true}, to, a, b);
    } else {
      for (int32_t row = 0; row < rows; ++row) {
        issue<kOp>({row, 0, kRepeat, whole, false}, to, a, b);
        if (rest > 0) issue<kOp>({row, whole, rest, 1, false}, to, a, b);
      }
    }
    PipeBarrier<PIPE_V>();
    return *this;
  }

  template <Op kOp>
  __aicore__ static inline void issue(const Run& run, const RowOperand& to, const RowOperand& a,
                                      const RowOperand& b) {
    const LocalTensor<float> z = to.from(run.row, run.chunk), x = a.from(run.row, run.chunk),
                             y = b.from(run.row, run.chunk);
    const uint8_t z_step = to.repeat_step(run.is_down), x_step = a.repeat_step(run.is_down);
    const BinaryRepeatParams steps(to.block_step, a.block_step, b.block_step, z_step, x_step,
                                   b.repeat_step(run.is_down));
    const uint64_t mask = run.lanes;
    if constexpr (kOp == Op::Sub) Sub(z, x, y, mask, run.repeats, steps);
    if constexpr (kOp == Op::Mul) Mul(z, x, y, mask, run.repeats, steps);
    if constexpr (kOp == Op::MulAdd) FusedMulAdd(z, x, y, mask, run.repeats, steps);
    if constexpr (kOp == Op::SumBlocks)
      BlockReduceSum(z, x, run.repeats, run.lanes, z_step, 1, x_step);
  }
};

// Sums along rows of up to kTile. WholeReduceSum takes seven times as long as BlockReduceSum, so it
// only gets a row's last 64 terms.
class RowSums {
 public:
  __aicore__ inline RowSums(VectorCore& core, int32_t rows, int32_t width)
      : eighths_(core.allocate(rows * round_up(tiles_in(width, kBlock), kBlock))),
        sixty_fourths_(core.allocate(rows * round_up(tiles_in(width, kRepeat), kBlock))),
        part_(core.allocate(rows)) {}

  // Sets `sums` from the first tile of some rows, and adds the later tiles.
  __aicore__ inline void add(const Floats& sums, RowTile terms, bool is_first) const {
    if (terms.width > kRepeat) terms = terms.block_sums(eighths_);
    if (terms.width > kRepeat) terms = terms.block_sums(sixty_fourths_);
    const Floats& to = is_first ? sums : part_;
    WholeReduceSum(to.at, terms.at, terms.width, terms.rows, 1, 1, terms.pitch / kBlock);
    to.done();
    if (!is_first) sums.plus(part_);
  }

 private:
  const Floats eighths_, sixty_fourths_, part_;
};

}  // namespace msf::ascend
