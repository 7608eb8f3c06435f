// A vector core's half of a tile of scores: 32 rows of 64 or 128 floats.
#pragma once

#include "ascend/attention_arguments.h"
#include "ascend/kernels/attention_tile.h"
#include "ascend/kernels/vector_core.h"

namespace msf::ascend {

// Operations between such a matrix and one value for each row, or for each column. An instruction
// takes a strip of 64 columns, with a repeat for each row.
class RowOps {
 public:
  __aicore__ inline explicit RowOps(VectorCore& core)
      : spread_(core.allocate(kOwnQueries * kBlock)), second_strip_(core.allocate(kOwnQueries)) {}

  __aicore__ inline void subtract(const Floats& x, const Floats& per_row) const {
    const BinaryRepeatParams params = spread(x, per_row);
    for (int32_t col = 0; col < width(x); col += kRepeat) {
      Sub(x.at[col], x.at[col], spread_.at, kRepeat, kOwnQueries, params);
    }
    x.done();
  }

  __aicore__ inline void multiply(const Floats& x, const Floats& per_row) const {
    const BinaryRepeatParams params = spread(x, per_row);
    for (int32_t col = 0; col < width(x); col += kRepeat) {
      Mul(x.at[col], x.at[col], spread_.at, kRepeat, kOwnQueries, params);
    }
    x.done();
  }

  __aicore__ inline void set_every_row(const Floats& x, const Floats& row) const {
    const BinaryRepeatParams params(1, 1, 1, pitch(x), pitch(x), 0);
    x.fill(0);
    for (int32_t col = 0; col < width(x); col += kRepeat) {
      Add(x.at[col], x.at[col], row.at[col], kRepeat, kOwnQueries, params);
    }
    x.done();
  }

  __aicore__ inline Floats sums(const Floats& to, const Floats& x) const {
    WholeReduceSum(to.at, x.at, kRepeat, kOwnQueries, 1, 1, pitch(x));
    if (width(x) == kRepeat) return to.done();
    WholeReduceSum(second_strip_.at, x.at[kRepeat], kRepeat, kOwnQueries, 1, 1, pitch(x));
    return to.done().plus(second_strip_);
  }

  // For 128 columns.
  __aicore__ inline Floats maxima(const Floats& to, const Floats& x) const {
    constexpr ReduceOrder kValues = ReduceOrder::ORDER_ONLY_VALUE;
    WholeReduceMax(to.at, x.at, kRepeat, kOwnQueries, 1, 1, pitch(x), kValues);
    WholeReduceMax(second_strip_.at, x.at[kRepeat], kRepeat, kOwnQueries, 1, 1, pitch(x), kValues);
    return to.done().max(to, second_strip_);
  }

  __aicore__ static inline int32_t width(const Floats& x) { return x.count / kOwnQueries; }

 private:
  __aicore__ static inline uint8_t pitch(const Floats& x) { return width(x) / kBlock; }

  // Fills a block with each row's value, which a stride of 0 then repeats along the row.
  __aicore__ inline BinaryRepeatParams spread(const Floats& x, const Floats& per_row) const {
    Brcb(spread_.at, per_row.at, kOwnQueries / kBlock, BrcbRepeatParams(1, 8));
    spread_.done();
    return BinaryRepeatParams(1, 1, 0, pitch(x), pitch(x), 1);
  }

  const Floats spread_, second_strip_;
};

// The vector side of every mixed kernel starts from this.
class ScoreSide {
 protected:
  static constexpr float kBlocked = -__builtin_inff();

  __aicore__ inline ScoreSide(TPipe& pipe, const MsfAttention& args, int64_t cube, int32_t width)
      : args_(args),
        heads_(args),
        exchange_(args, cube),
        core_(pipe),
        rows_(core_),
        width_(width),
        scale_(heads_.scale()),
        scores_(core_.allocate(kOwnQueries * width)),
        scratch_(core_.allocate()),
        indices_(core_.allocate(kKeyTile)),
        line_(core_.allocate(kKeyTile)) {
    CreateVecIndex(indices_.at, 0.0f, kKeyTile);
    indices_.done();
  }

  // A comparison reads a whole repeat.
  __aicore__ inline Floats per_query() { return core_.allocate(kRepeat).first(kOwnQueries); }

  __aicore__ inline Place own(Place at) const {
    at.query += GetSubBlockIdx() * kOwnQueries;
    return at;
  }

  // Takes this step's products, scaled, with -inf for all that is blocked or past the last key.
  __aicore__ inline void load_scores(const Place& at, int64_t step) {
    Exchange::wait(Exchange::kScoresReady);
    core_.load(scores_, Exchange::own_half(exchange_.products(0, step, width_))).times(scale_);
    const Floats blocked = scratch_.first(scores_.count);
    const int32_t queries = heads_.queries_at(at, kOwnQueries), keys = heads_.keys_at(at, width_);
    if (args_.mask.span.address && queries > 0 && keys > 0) {
      load_mask(blocked, at, queries, keys);
      core_.test.where(blocked, CMPMODE::EQ, 0).keep(scores_, kBlocked);
    }
    const int32_t first_row_end =
        clamped(at.query + heads_.diagonal - at.key + 1, -kKeyTile, width_);
    if (first_row_end < width_ || keys < width_) {
      const Floats ends = line_.first(kOwnQueries).add(indices_, static_cast<float>(first_row_end));
      rows_.set_every_row(blocked, indices_);
      rows_.subtract(blocked, ends.min(ends, static_cast<float>(keys)));
      core_.test.where(blocked, CMPMODE::LT, 0).keep(scores_, kBlocked);
    }
  }

  const MsfAttention& args_;
  const Heads heads_;
  const Exchange exchange_;
  VectorCore core_;
  const RowOps rows_;
  const int32_t width_;
  const float scale_;
  const Floats scores_, scratch_;

 private:
  // What is past the last query or key is left as it comes.
  __aicore__ inline void load_mask(const Floats& to, const Place& at, int32_t queries,
                                   int32_t keys) {
    const MsfMatrices& mask = args_.mask;
    const MsfSpan first =
        offset(Heads::first(mask, at.batch, at.head, at.query), at.key * mask.col);
    if (mask.row && mask.col) {
      core_.load_bools(to, {first, mask.row, queries, keys}, width_);
    } else if (mask.col) {
      rows_.set_every_row(to, core_.load_bools(line_, {first, 0, 1, keys}, width_));
    } else if (mask.row) {
      rows_.subtract(to.fill(0), core_.load_bools(line_, {first, 0, 1, queries}, kOwnQueries));
    } else {
      to.fill(core_.value(core_.load_bools(line_, {first, 0, 1, 1}, kOwnQueries)));
    }
  }

  const Floats indices_, line_;
};

}  // namespace msf::ascend
