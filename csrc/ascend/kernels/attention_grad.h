// For each tile of the scores the cube core makes q * k^T and dP = dout * v^T. The vector cores
// recompute the weights P, and dS = P * (dP - delta) * scale. The cube core then adds up
// dq = dS * k along a row of tiles, or dk = dS^T * q and dv = P^T * dout along a column. Two
// kernels do that without atomic sums, and so give the same bits on every run.
#pragma once

#include "ascend/kernels/attention_operands.h"
#include "ascend/kernels/attention_scores.h"

namespace msf::ascend {

// The tiles of the scores that one tile of a gradient sums over.
template <bool kOfKeys>
class Sweep {
 public:
  __aicore__ inline Sweep(const Heads& heads, int64_t tile) : heads_(heads) {
    if constexpr (kOfKeys) {
      const MsfAttention& args = heads.args;
      const int64_t tiles = tiles_in(args.keys, kGradKeyTile), head = tile / tiles;
      const int64_t key = tile % tiles * kGradKeyTile;
      const int64_t first_seeing = clamped(key - heads.diagonal, 0, args.queries);
      start_ = {head / args.kv_heads, head % args.kv_heads * heads.group, first_seeing, key, 0, 0};
      per_head_ =
          first_seeing < args.queries ? tiles_in(args.queries - first_seeing, kQueryTile) : 1;
      steps = per_head_ * heads.group;
    } else {
      start_ = heads.query_tile(tile, kQueryTile);
      steps = tiles_in(heads.keys_seen(start_), kGradKeyTile);
    }
    start_.width = kGradKeyTile;
  }

  __aicore__ inline Place at(int64_t step) const {
    Place at = start_;
    if constexpr (kOfKeys) {
      at.head += step / per_head_;
      at.query += step % per_head_ * kQueryTile;
      at.height = heads_.height_from(at.query, kQueryTile);
    } else {
      at.key = step * kGradKeyTile;
    }
    return at;
  }

  int64_t steps;

 private:
  const Heads& heads_;
  Place start_;
  int64_t per_head_ = 1;
};

// The operands of the gradient's own tile stay in L1 for a sweep, and the others for a step.
template <class T, bool kOfKeys>
class GradCube : ProductSide<T> {
  using ProductSide<T>::args_, ProductSide<T>::heads_, ProductSide<T>::exchange_,
      ProductSide<T>::core_;

 public:
  __aicore__ inline GradCube(TPipe& pipe, const MsfAttention& args, int64_t cube)
      : ProductSide<T>(pipe, args, cube),
        products_(pipe, 2, kQueryTile * kGradKeyTile),
        sums_(pipe, kOfKeys ? 2 : 1, (kOfKeys ? kGradKeyTile : kQueryTile) * kLargestHead) {}

  __aicore__ inline void process(int64_t tile) {
    const Sweep<kOfKeys> sweep(heads_, tile);
    const Place start = sweep.at(0);
    const LocalTensor<float> sum = sums_.begin(), dv = kOfKeys ? sums_.begin() : sum;
    Pair own = kOfKeys ? fetch_keys(start) : fetch_queries(start);
    Pair next = make_products(own, start, 0);
    for (int64_t step = 0; step < sweep.steps; ++step) {
      Pair passing = next;
      if (step + 1 < sweep.steps) next = make_products(own, sweep.at(step + 1), step + 1);
      Exchange::wait(Exchange::kWeightsReady, step);
      accumulate(sum, Exchange::kWide, sweep.at(step), step, passing.of_scores);
      if (kOfKeys) accumulate(dv, Exchange::kNarrow, sweep.at(step), step, passing.of_dp);
      release(passing);
    }
    release(own);
    if (kOfKeys) {
      sums_.finish(heads_.key_rows(args_.dk, start), sum, start.width);
      sums_.finish(heads_.key_rows(args_.dv, start), dv, start.width);
    } else {
      sums_.finish(heads_.query_rows(args_.dq, start), sum, start.height);
    }
  }

 private:
  struct Pair {
    Operand<T> of_scores, of_dp;
  };

  __aicore__ inline Pair fetch_queries(const Place& at) {
    return {this->queries(args_.q, at), this->queries(args_.dout, at)};
  }
  __aicore__ inline Pair fetch_keys(const Place& at) {
    return {this->keys(args_.k, at), this->keys(args_.v, at)};
  }
  __aicore__ inline void release(Pair& pair) {
    core_.release(pair.of_scores);
    core_.release(pair.of_dp);
  }

  // Returns the operands that it fetched.
  __aicore__ inline Pair make_products(const Pair& own, const Place& at, int64_t step) {
    const Pair passing = kOfKeys ? fetch_queries(at) : fetch_keys(at);
    const Pair &left = kOfKeys ? passing : own, &right = kOfKeys ? own : passing;
    core_.product(exchange_.products(Exchange::kWide, step, at), products_, left.of_scores,
                  right.of_scores.transposed());
    core_.product(exchange_.products(Exchange::kNarrow, step, at), products_, left.of_dp,
                  right.of_dp.transposed());
    Exchange::from_cube(Exchange::kScoresReady, step);
    return passing;
  }

  __aicore__ inline void accumulate(const LocalTensor<float>& sum, Exchange::Slot slot,
                                    const Place& at, int64_t step, const Operand<T>& right) {
    Operand<T> left = core_.fetch(exchange_.factors(slot, step, at), at.height);
    core_.multiply(sum, kOfKeys ? left.transposed() : left, right, step == 0);
    core_.release(left);
  }

  Results<T> products_, sums_;
};

// The wide slots take the scores and dS, and the narrow ones dP and P.
template <bool kOfKeys>
class GradVector : ScoreSide {
  static_assert(kOwnQueries * kGradKeyTile <= kTile, "a step is one tile of a vector core");

 public:
  __aicore__ inline GradVector(TPipe& pipe, const MsfAttention& args, int64_t cube)
      : ScoreSide(pipe, args, cube),
        weights_(core_.allocate()),
        largest_(per_query()),
        norm_(per_query()),
        delta_(per_query()) {}

  __aicore__ inline void process(int64_t tile) {
    const Sweep<kOfKeys> sweep(heads_, tile);
    for (int64_t step = 0; step < sweep.steps; ++step) {
      const Place whole = sweep.at(step), at = whole.own_half();
      if (kOfKeys || step == 0) load_statistics(at);
      const Matrix p = shaped(weights_, at), ds = shaped(scratch_, at);
      Exchange::wait(Exchange::kScoresReady, step);
      load_scores(p, at, own_half(exchange_.products(Exchange::kWide, step, whole)));
      rows_.subtract(p, largest_);
      p.exp(p);
      rows_.multiply(p, norm_);
      if (kOfKeys) core_.store(own_half(exchange_.factors(Exchange::kNarrow, step, whole)), p);

      core_.load(ds, own_half(exchange_.products(Exchange::kNarrow, step, whole)));
      rows_.subtract(ds, delta_);
      ds.times(p).times(scale_);
      core_.store(own_half(exchange_.factors(Exchange::kWide, step, whole)), ds);
      Exchange::from_vector(Exchange::kWeightsReady, step);
    }
  }

 private:
  // Zeros past the last query give those rows no weight.
  __aicore__ inline void load_statistics(const Place& at) {
    const int32_t queries = heads_.queries_at(at);
    if (queries < at.height) largest_.fill(0), norm_.fill(0), delta_.fill(0);
    if (queries == 0) return;
    core_.load(largest_.first(queries), args_.stats, heads_.per_query(at, 0, 2));
    core_.load(norm_.first(queries), args_.stats, heads_.per_query(at, 1, 2));
    core_.load(delta_.first(queries), args_.deltas, heads_.per_query(at, 0, 1));
  }

  const Floats weights_, largest_, norm_, delta_;
};

template <class T>
using QueryGradCube = GradCube<T, false>;
template <class T>
using KeyGradCube = GradCube<T, true>;

}  // namespace msf::ascend
