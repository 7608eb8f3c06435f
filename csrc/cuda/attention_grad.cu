// Backward recomputes the weights P from the saved statistics. With dP = dout * v^T and each
// query's delta = dout . out, the scores' gradient is dS = P * (dP - delta).
//
// One kernel owns queries and another keys. That takes seven products where atomic sums would take
// five, and in return gives the same bits on every run.
#include "core/entry_point.h"
#include "cuda/attention_scores.cuh"

namespace msf::cuda {
namespace {

// Calls compute(stage, step) for each step, on tiles that fetch(stage, step) has brought. With two
// stages the next step's tiles arrive meanwhile. Tiles fetched before the call are there too.
template <class Math, class Fetch, class Compute>
MSF_DEVICE void pipeline(int steps, Fetch fetch, Compute compute) {
  if (steps > 0) fetch(0, 0);
  for (int step = 0; step < steps; ++step) {
    finish_fetches<Math>();
    if (Math::kStages == 2 && step + 1 < steps) fetch((step + 1) % 2, step + 1);
    compute(step % Math::kStages, step);
    if (Math::kStages == 1 && step + 1 < steps) {
      __syncthreads();
      fetch(0, step + 1);
    }
  }
  Math::wait();
}

// Of a thread's two queries.
template <class Math>
struct QueryStats {
  Floats<2> largest{}, norm{}, delta{};

  MSF_DEVICE QueryStats(const Heads& heads, Span douts, const Place& at) {
    const Rows rows = heads.query_rows(at.h, at.first);
    unrolled<2>([&](int r) {
      const int row = Math::warp_row() + FragmentOf<Math>::row(r);
      if (row < rows.count) {
        largest[r] = heads.p.row_max(at.b, at.h)[at.first + row];
        norm[r] = heads.p.row_norm(at.b, at.h)[at.first + row];
        delta[r] = Math::partial_dot(heads.p.out.span, douts, rows, row);
      }
      delta[r] = lane_sum<4>(delta[r]);
    });
  }
};

template <class Math>
struct QueryTiles {
  TileOf<Math> q, dout;
  KeyTileOf<Math, Math::kStep> k[Math::kStages], v[Math::kStages];

  MSF_DEVICE void fetch_queries(const Heads& heads, Span douts, const Place& at) {
    const typename Math::Reader queries(heads.query_rows(at.h, at.first));
    queries.fetch(q, heads.p.q.span);
    queries.fetch(dout, douts);
  }

  MSF_DEVICE void fetch_keys(const Attention& p, const typename Math::Reader& keys, int stage) {
    keys.fetch(k[stage], p.k.span);
    keys.fetch(v[stage], p.v.span);
  }

  MSF_DEVICE auto score_grads(const Heads& heads, const Place& at, const QueryStats<Math>& stats,
                              int stage, int key) const {
    auto scores = Math::times_transposed(q, k[stage]);
    to_scores<false>(scores, heads.p, terms_of(heads, at.h), at.first + Math::warp_row(), key);
    scores.for_each(
        [&](float& s, int r, int, float dp) {
          s = exp_below(s, stats.largest[r]) * stats.norm[r] * (dp - stats.delta[r]);
        },
        Math::times_transposed(dout, v[stage]));
    return scores;
  }
};

// dq = dS * k * scale. Also leaves each query's delta for the next kernel.
template <class Math>
__global__ void __launch_bounds__(Math::kThreads, 2)
    query_grad_kernel(const AttentionGrad p, float* deltas) {
  constexpr int kStep = Math::kStep;
  const Place at = own_place<Math>(p.heads, p.queries, true);
  const Heads heads{p, at.b};
  const int query = at.first + Math::warp_row(), first_key = heads.first_step<kStep>(at.first);
  auto& tiles = shared<QueryTiles<Math>>();
  tiles.fetch_queries(heads, p.dout.span, at);
  const QueryStats<Math> stats(heads, p.dout.span, at);
  FragmentOf<Math> dq;
  unrolled<2>([&](int r) {
    const int i = query + dq.row(r);
    if (i >= heads.queries || lane() % 4 > 0) return;
    deltas[(at.b * p.heads + at.h) * p.queries + i] = stats.delta[r];
  });

  typename Math::Reader keys(heads.key_rows(at.h / heads.group, first_key));
  const auto fetch = [&](int stage, int) {
    tiles.fetch_keys(p, keys, stage);
    keys.advance(kStep);
  };
  const auto compute = [&](int stage, int step) {
    if (query >= heads.queries) return;
    const int key = first_key + step * kStep;
    Math::add_product(dq, tiles.score_grads(heads, at, stats, stage, key), tiles.k[stage]);
  };
  pipeline<Math>(ceil_div(heads.end_key(at.first + kOwnRows<Math>) - first_key, kStep), fetch,
                 compute);
  store_rows<Math>(p.dq.span, heads.query_rows(at.h, at.first), dq, {{heads.scale, heads.scale}});
}

template <class Math>
struct KeyTiles {
  TileOf<Math> k, v;
  struct Stage {
    TileOf<Math, Math::kStep> q, dout;
    float largest[Math::kStep], norm[Math::kStep], delta[Math::kStep];
  } stages[Math::kStages];
};

// dv = P^T * dout and dk = dS^T * q * scale, over all the query heads that share this key head.
template <class Math>
__global__ void __launch_bounds__(Math::kThreads, 2)
    key_grad_kernel(const AttentionGrad p, const float* deltas) {
  constexpr int kStep = Math::kStep;
  const Place at = own_place<Math>(p.kv_heads, p.keys, false);
  const Heads heads{p, at.b};
  const int key = at.first + Math::warp_row();
  const int end_key = min(at.first + kOwnRows<Math>, heads.band.keys);
  const int first_seeing = max(at.first - heads.band.highest, 0);
  const int end_seeing = at.first < end_key ? min(end_key - heads.band.lowest, heads.queries) : 0;
  const int steps_per_head = ceil_div(max(end_seeing - first_seeing, 0), kStep);
  const auto head_at = [&](int step) { return at.h * heads.group + step / steps_per_head; };
  const auto query_at = [&](int step) { return first_seeing + step % steps_per_head * kStep; };
  auto& tiles = shared<KeyTiles<Math>>();
  FragmentOf<Math> dk, dv;

  const typename Math::Reader keys(heads.key_rows(at.h, at.first));
  keys.fetch(tiles.k, p.k.span);
  keys.fetch(tiles.v, p.v.span);
  const auto fetch = [&](int stage, int step) {
    auto& in = tiles.stages[stage];
    const int h = head_at(step), query = query_at(step), own = threadIdx.x, i = query + own;
    const typename Math::Reader queries(heads.query_rows(h, query));
    queries.fetch(in.q, p.q.span);
    queries.fetch(in.dout, p.dout.span);
    if (own >= kStep) return;
    Math::fetch(in.largest[own], p.row_max(at.b, h), i, heads.queries);
    Math::fetch(in.norm[own], p.row_norm(at.b, h), i, heads.queries);
    Math::fetch(in.delta[own], deltas + (at.b * p.heads + h) * p.queries, i, heads.queries);
  };
  const auto compute = [&](int stage, int step) {
    if (key >= heads.band.keys) return;
    const auto& in = tiles.stages[stage];
    FragmentOf<Math, kStep> weights = Math::times_transposed(tiles.k, in.q);
    to_scores<true>(weights, p, terms_of(heads, head_at(step)), query_at(step), key);
    weights.for_each([&](float& s, int, int c) {
      const int i = weights.col(c);
      s = exp_below(s, in.largest[i]) * in.norm[i];
    });
    Math::add_product(dv, weights, in.dout);
    weights.for_each([&](float& s, int, int c, float dp) { s *= dp - in.delta[weights.col(c)]; },
                     Math::times_transposed(tiles.v, in.dout));
    Math::add_product(dk, weights, in.q);
  };
  pipeline<Math>(heads.group * steps_per_head, fetch, compute);
  Rows rows = heads.key_rows(at.h, at.first);
  rows.count = p.keys - at.first;  // Those past the key length get their zeros.
  store_rows<Math>(p.dk.span, rows, dk, {{heads.scale, heads.scale}});
  store_rows<Math>(p.dv.span, rows, dv, {{1, 1}});
}

// One axis of the scores, in tiles. A block owns one tile of it, or sums over all of them if the
// bias is broadcast along it.
struct BiasAxis {
  int tiles;
  bool is_summed;

  MSF_INLINE int blocks() const { return is_summed ? 1 : tiles; }
  MSF_INLINE int steps() const { return is_summed ? tiles : 1; }
};

struct BiasAxes {
  BiasAxis batch, head, query, key;
};

template <class Math>
__global__ void __launch_bounds__(Math::kThreads, 2)
    bias_grad_kernel(const AttentionBiasGrad p, const BiasAxes axes) {
  constexpr int kRows = kOwnRows<Math>, kCols = Math::kStep;
  int rest = blockIdx.x;
  const auto own_tile = [&](BiasAxis axis) {
    const int tile = rest % axis.blocks();
    rest /= axis.blocks();
    return tile;
  };
  const int key = own_tile(axes.key) * kCols, query = own_tile(axes.query) * kRows;
  const int head = own_tile(axes.head), batch = own_tile(axes.batch);
  auto& tiles = shared<QueryTiles<Math>>();

  // A bias that is the same for every key cancels in the softmax, so its gradient is zero.
  FragmentOf<Math, kCols> sum;
  for (int b = 0; b < axes.batch.steps() && !axes.key.is_summed; ++b) {
    const Heads heads{p, batch + b};
    for (int i = 0; i < axes.head.steps() * axes.query.steps(); ++i) {
      const Place at{batch + b, head + i / axes.query.steps(),
                     query + i % axes.query.steps() * kRows};
      if (key >= heads.end_key(at.first + kRows)) continue;
      if (key + kCols <= heads.band.first_key(at.first)) continue;
      const QueryStats<Math> stats(heads, p.dout.span, at);
      tiles.fetch_queries(heads, p.dout.span, at);
      const typename Math::Reader keys(heads.key_rows(at.h / heads.group, key));
      tiles.fetch_keys(p, keys, 0);
      finish_fetches<Math>();
      sum.for_each([](float& total, int, int, float ds) { total += ds; },
                   tiles.score_grads(heads, at, stats, 0, key));
      __syncthreads();
    }
  }

  // What is left is to sum the tile's own rows, if those are broadcast.
  auto& tile = shared<float[kRows][kCols + 1]>();
  static_assert(sizeof tile <= sizeof tiles);
  sum.for_each(
      [&](float ds, int r, int c) { tile[Math::warp_row() + sum.row(r)][sum.key(c)] = ds; });
  __syncthreads();
  const int rows = axes.query.is_summed ? 1 : min(kRows, int(p.queries) - query);
  const int cols = axes.key.is_summed ? 1 : min(kCols, int(p.keys) - key);
  for (int cell = threadIdx.x; cell < rows * cols; cell += Math::kThreads) {
    const int row = cell / cols, col = cell % cols;
    Floats<1> total{};
    for (int i = 0; i < (axes.query.is_summed ? kRows : 1); ++i) total[0] += tile[row + i][col];
    store(p.dbias.span, p.dbias.offset(batch, head, query + row, key + col), total);
  }
}

}  // namespace
}  // namespace msf::cuda

void msf::backend::run(const AttentionGrad& p, void* stream) {
  using namespace cuda;
  float* deltas = p.scratch.workspace(p.batch * p.heads * p.queries);
  const bool is_aligned = are_aligned(p.dout.span, p.dq.span, p.dk.span, p.dv.span);
  with_math<Pass::kQueryGrad>(p, is_aligned, [&](auto math) {
    using Math = decltype(math);
    const Grid grid = grid_over<Math>(p, p.heads, p.queries, sizeof(QueryTiles<Math>));
    launch(query_grad_kernel<Math>, grid, stream, p, deltas);
  });
  with_math<Pass::kKeyGrad>(p, is_aligned, [&](auto math) {
    using Math = decltype(math);
    const Grid grid = grid_over<Math>(p, p.kv_heads, p.keys, sizeof(KeyTiles<Math>));
    launch(key_grad_kernel<Math>, grid, stream, p, deltas);
  });
}

void msf::backend::run(const AttentionBiasGrad& p, void* stream) {
  using namespace cuda;
  if (p.bias_numel == 0) return;
  with_math<Pass::kBiasGrad>(p, are_aligned(p.dout.span), [&](auto math) {
    using Math = decltype(math);
    const auto axis = [](int64_t length, int64_t tile, int64_t stride) {
      return BiasAxis{static_cast<int>(ceil_div(length, tile)), stride == 0};
    };
    const BiasAxes axes{axis(p.batch, 1, p.bias.batch), axis(p.heads, 1, p.bias.head),
                        axis(p.queries, kOwnRows<Math>, p.bias.row),
                        axis(p.keys, Math::kStep, p.bias.col)};
    const int64_t blocks =
        int64_t{axes.batch.blocks()} * axes.head.blocks() * axes.query.blocks() * axes.key.blocks();
    launch(bias_grad_kernel<Math>, {blocks, Math::kThreads, sizeof(QueryTiles<Math>)}, stream, p,
           axes);
  });
}

int64_t msf::backend::attention_grad_workspace(int64_t query_rows) { return query_rows; }

MSF_ATTENTION_ENTRY_POINTS(AttentionGrad)
MSF_ATTENTION_ENTRY_POINTS(AttentionBiasGrad)
MSF_ENTRY_POINT(RangedAttentionGrad)
MSF_ENTRY_POINT(RangedAttentionBiasGrad)
