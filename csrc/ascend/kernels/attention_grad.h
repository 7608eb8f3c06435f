// For each tile of the scores the cube core makes q * k^T and dP = dout * v^T. The vector cores
// recompute the weights P, and dS = P * (dP - delta) * scale. The cube core then adds up
// dq = dS * k along a row of tiles, or dk = dS^T * q and dv = P^T * dout along a column. Two
// kernels do that without atomic sums, and so give the same bits on every run.
#pragma once

#include "ascend/kernels/attention_scores.h"
#include "ascend/kernels/cube_core.h"

namespace msf::ascend {

static_assert(kGradKeyTile == kQueryTile, "a result in the cube core has kQueryTile rows");

// The tiles of the scores that one tile of a gradient sums over.
template <bool kOfKeys>
class Sweep {
 public:
  __aicore__ inline Sweep(const Heads& heads, int64_t tile) {
    if constexpr (kOfKeys) {
      const MsfAttention& args = heads.args;
      const int64_t tiles = tiles_in(args.keys, kGradKeyTile), head = tile / tiles;
      const int64_t key = tile % tiles * kGradKeyTile;
      const int64_t first_seeing = clamped(key - heads.diagonal, 0, args.queries);
      start = {head / args.kv_heads, head % args.kv_heads * heads.group, first_seeing, key};
      per_head_ =
          first_seeing < args.queries ? tiles_in(args.queries - first_seeing, kQueryTile) : 1;
      steps = per_head_ * heads.group;
    } else {
      start = heads.query_tile(tile, kQueryTile);
      steps = heads.key_steps(start, kGradKeyTile);
    }
  }

  __aicore__ inline Place at(int64_t step) const {
    if constexpr (!kOfKeys) return {start.batch, start.head, start.query, step * kGradKeyTile};
    const int64_t query = start.query + step % per_head_ * kQueryTile;
    return {start.batch, start.head + step / per_head_, query, start.key};
  }

  Place start;
  int64_t steps;

 private:
  int64_t per_head_ = 1;
};

template <class T, bool kOfKeys>
class GradCube {
 public:
  __aicore__ inline GradCube(TPipe& pipe, const MsfAttention& args, int64_t cube)
      : args_(args), heads_(args), exchange_(args, cube), core_(pipe) {}

  __aicore__ inline void process(int64_t tile) {
    const Sweep<kOfKeys> sweep(heads_, tile);
    const LocalTensor<float> sum = core_.begin(), dv = kOfKeys ? core_.begin() : sum;
    make_products(sweep.start, 0);
    for (int64_t step = 0; step < sweep.steps; ++step) {
      if (step + 1 < sweep.steps) make_products(sweep.at(step + 1), step + 1);
      const Place at = sweep.at(step);
      Exchange::wait(Exchange::kWeightsReady);
      core_.multiply(sum, factor(0, step),
                     kOfKeys ? queries(args_.q, at) : keys(args_.k, at, false), step == 0);
      if (kOfKeys) core_.multiply(dv, factor(1, step), queries(args_.dout, at), step == 0);
    }
    if (kOfKeys) {
      core_.finish(heads_.key_rows(args_.dk, sweep.start, kGradKeyTile), sum);
      core_.finish(heads_.key_rows(args_.dv, sweep.start, kGradKeyTile), dv);
    } else {
      core_.finish(heads_.query_rows(args_.dq, sweep.start, kQueryTile), sum);
    }
  }

 private:
  __aicore__ inline Operand queries(const MsfMatrices& m, const Place& at) const {
    return {heads_.query_rows(m, at, kQueryTile), kQueryTile, false};
  }
  __aicore__ inline Operand keys(const MsfMatrices& m, const Place& at, bool is_transposed) const {
    return {heads_.key_rows(m, at, kGradKeyTile), kGradKeyTile, is_transposed};
  }
  __aicore__ inline Operand factor(int32_t kind, int64_t step) const {
    return {exchange_.factors(kind, step, kGradKeyTile), kQueryTile, kOfKeys};
  }

  __aicore__ inline void make_products(const Place& at, int64_t step) {
    core_.product(exchange_.products(0, step, kGradKeyTile), queries(args_.q, at),
                  keys(args_.k, at, true));
    core_.product(exchange_.products(1, step, kGradKeyTile), queries(args_.dout, at),
                  keys(args_.v, at, true));
    Exchange::from_cube(Exchange::kScoresReady);
  }

  const MsfAttention& args_;
  const Heads heads_;
  const Exchange exchange_;
  CubeCore<T> core_;
};

template <bool kOfKeys>
class GradVector : ScoreSide {
 public:
  __aicore__ inline GradVector(TPipe& pipe, const MsfAttention& args, int64_t cube)
      : ScoreSide(pipe, args, cube, kGradKeyTile),
        largest_(per_query()),
        norm_(per_query()),
        delta_(per_query()) {}

  __aicore__ inline void process(int64_t tile) {
    const Sweep<kOfKeys> sweep(heads_, tile);
    for (int64_t step = 0; step < sweep.steps; ++step) {
      const Place at = own(sweep.at(step));
      if (kOfKeys || step == 0) load_statistics(at);
      load_scores(at, step);
      rows_.subtract(scores_, largest_);
      rows_.multiply(scores_.exp(scores_), norm_);
      if (kOfKeys) core_.store(Exchange::own_half(exchange_.factors(1, step, width_)), scores_);

      const Floats dp = scratch_.first(scores_.count);
      rows_.subtract(core_.load(dp, Exchange::own_half(exchange_.products(1, step, width_))),
                     delta_);
      core_.store(Exchange::own_half(exchange_.factors(0, step, width_)),
                  dp.times(scores_).times(scale_));
      Exchange::from_vector(Exchange::kWeightsReady);
    }
  }

 private:
  // Zeros past the last query give those rows no weight.
  __aicore__ inline void load_statistics(const Place& at) {
    const int32_t queries = heads_.queries_at(at, kOwnQueries);
    if (queries < kOwnQueries) largest_.fill(0), norm_.fill(0), delta_.fill(0);
    if (queries == 0) return;
    core_.load(largest_.first(queries), args_.stats, heads_.per_query(at, 0, 2));
    core_.load(norm_.first(queries), args_.stats, heads_.per_query(at, 1, 2));
    core_.load(delta_.first(queries), args_.deltas, heads_.per_query(at, 0, 1));
  }

  const Floats largest_, norm_, delta_;
};

template <class T>
using QueryGradCube = GradCube<T, false>;
template <class T>
using KeyGradCube = GradCube<T, true>;

}  // namespace msf::ascend
