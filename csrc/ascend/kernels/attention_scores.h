// A vector core's rows of a tile of scores: scaled, and with -inf for all that is not seen.
#pragma once

#include "ascend/kernels/attention_rows.h"
#include "ascend/kernels/attention_tile.h"

namespace msf::ascend {

__aicore__ inline Matrix shaped(const Floats& x, const Place& like) {
  return shaped(x, like.height, like.width);
}

// The vector side of every mixed kernel starts from this.
class ScoreSide {
 protected:
  __aicore__ inline ScoreSide(TPipe& pipe, const MsfAttention& args, int64_t cube)
      : args_(args),
        heads_(args),
        exchange_(args, cube),
        core_(pipe),
        rows_(core_),
        scale_(heads_.scale()),
        scratch_(core_.allocate()),
        indices_(core_.allocate(kKeyTile)),
        line_(core_.allocate(kKeyTile)) {
    CreateVecIndex(indices_.at, 0.0f, kKeyTile);
    indices_.done();
  }

  __aicore__ inline Floats per_query() { return core_.allocate(kOwnQueries); }

  __aicore__ inline void load_scores(const Matrix& to, const Place& at, const Rows& products) {
    const int32_t at_once = rows_in_tile(at.width);
    for (int32_t row = 0; row < at.height; row += at_once) {
      const Matrix scores = to.rows(row, at_once);
      core_.load(scores, rows_of(products, row, at_once)).times(scale_);
      block_masked(scores, at.rows(row, at_once));
      block_later_keys(scores, at.rows(row, at_once));
    }
  }

  // `to` may have fewer rows.
  __aicore__ inline void store(const Rows& to, const Matrix& from) {
    const int32_t at_once = rows_in_tile(from.width);
    for (int32_t row = 0; row < to.count; row += at_once) {
      core_.store(rows_of(to, row, at_once), from.rows(row, at_once));
    }
  }

  const MsfAttention& args_;
  const Heads heads_;
  const Exchange exchange_;
  VectorCore core_;
  const RowOps rows_;
  const float scale_;
  const Floats scratch_;  // load_scores() overwrites it.

 private:
  static constexpr float kBlocked = -__builtin_inff();

  // What is past the last query or key may be blocked or not.
  __aicore__ inline void block_masked(const Matrix& scores, const Place& at) {
    const MsfMatrices& mask = args_.mask;
    const int32_t queries = heads_.queries_at(at), keys = heads_.keys_at(at);
    if (!mask.span.address || queries == 0 || keys == 0) return;
    const Matrix blocked = shaped(scratch_, at);
    const MsfSpan first =
        offset(Heads::first(mask, at.batch, at.head, at.query), at.key * mask.col);
    if (mask.row && mask.col) {
      core_.load_bools(blocked, {first, mask.row, queries, keys}, at.width);
    } else if (mask.col) {
      rows_.set_every_row(blocked, core_.load_bools(line_, {first, 0, 1, keys}, at.width));
    } else if (mask.row) {
      blocked.fill(0);
      rows_.subtract(blocked, core_.load_bools(line_, {first, 0, 1, queries}, kOwnQueries));
    } else {
      blocked.fill(core_.value(core_.load_bools(line_, {first, 0, 1, 1}, kOwnQueries)));
    }
    core_.test.where(blocked, CMPMODE::EQ, 0).keep(scores, kBlocked);
  }

  // Those past the diagonal, or past the last key.
  __aicore__ inline void block_later_keys(const Matrix& scores, const Place& at) {
    const int32_t keys = heads_.keys_at(at);
    const int32_t first_row_end =
        clamped(at.query + heads_.diagonal - at.key + 1, -at.height, at.width);
    if (first_row_end == at.width && keys == at.width) return;
    const Floats ends = line_.first(at.height).add(indices_, static_cast<float>(first_row_end));
    const Matrix past_end = shaped(scratch_, at);
    rows_.set_differences(past_end, indices_, ends.min(ends, static_cast<float>(keys)));
    core_.test.where(past_end, CMPMODE::LT, 0).keep(scores, kBlocked);
  }

  const Floats indices_, line_;
};

}  // namespace msf::ascend
