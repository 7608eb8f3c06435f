// Backward recomputes the weights P from the saved statistics. With dP = dout * v^T and each
// query's delta = dout . out, the scores' gradient is dS = P * (dP - delta).
//
// One kernel owns queries and another keys. That takes seven products where atomic sums would take
// five, and in return gives the same bits on every run.
#include "core/entry_point.h"
#include "cuda/attention_tile.cuh"

namespace msf::cuda {
namespace {

// Of a thread's two queries.
struct QueryStats {
  Floats<2> largest{}, norm{}, delta{};

  MSF_DEVICE QueryStats(const Attention& p, const Matrices& dout, int b, int h, int query) {
    unrolled<2>([&](int half) {
      const int i = query + Fragment<8>::row(half);
      if (i < p.queries) {
        largest[half] = p.row_max(b, h)[i];
        norm[half] = p.row_norm(b, h)[i];
        const int64_t row = p.out.offset(b, h, i);
        for (int d = lane() % 4; d < p.head_size; d += 4) {
          delta[half] += load<1>(p.out.span, row + d)[0] * load<1>(dout.span, row + d)[0];
        }
      }
      delta[half] = lane_sum<4>(delta[half]);
    });
  }
};

template <class Math>
struct QueryTiles {
  TileOf<Math> q, dout;
  TileOf<Math, Math::kGradStep> k[Math::kStages], v[Math::kStages];

  MSF_DEVICE void fetch_queries(const Heads& heads, const Matrices& douts, const Place& at) {
    Math::fetch(q, heads.query_rows(heads.p.q, at.b, at.h, at.first));
    Math::fetch(dout, heads.query_rows(douts, at.b, at.h, at.first));
  }

  MSF_DEVICE void fetch_keys(const Heads& heads, const Place& at, int stage, int key) {
    Math::fetch(k[stage], heads.key_rows(heads.p.k, at.b, at.h / heads.group, key));
    Math::fetch(v[stage], heads.key_rows(heads.p.v, at.b, at.h / heads.group, key));
  }

  MSF_DEVICE auto score_grads(const Heads& heads, const Place& at, const QueryStats& stats,
                              int stage, int key) const {
    auto scores = Math::times_transposed(q, k[stage]);
    heads.to_scores<false>(scores, at.b, at.h, at.first + warp_row(), key);
    scores.for_each(
        [&](float& s, int half, int, float dp) {
          s = exp_below(s, stats.largest[half]) * stats.norm[half] * (dp - stats.delta[half]);
        },
        Math::times_transposed(dout, v[stage]));
    return scores;
  }
};

// dq = dS * k * scale. Also leaves each query's delta for the next kernel.
template <class Math>
__global__ void __launch_bounds__(Math::kThreads, 2)
    query_grad_kernel(const AttentionGrad p, float* deltas) {
  constexpr int kStep = Math::kGradStep;
  const Heads heads{p};
  const Place at = own_place<Math>(p.heads, heads.queries, true);
  const int query = at.first + warp_row();
  auto& tiles = shared<QueryTiles<Math>>();
  tiles.fetch_queries(heads, p.dout, at);
  const QueryStats stats(p, p.dout, at.b, at.h, query);
  Fragment<Math::kHeadSize> dq;
  unrolled<2>([&](int half) {
    const int i = query + dq.row(half);
    if (i >= heads.queries || lane() % 4 > 0) return;
    deltas[(at.b * p.heads + at.h) * p.queries + i] = stats.delta[half];
  });

  const auto fetch = [&](int stage, int step) { tiles.fetch_keys(heads, at, stage, step * kStep); };
  const auto compute = [&](int stage, int step) {
    if (query >= heads.queries) return;
    Math::add_product(dq, tiles.score_grads(heads, at, stats, stage, step * kStep), tiles.k[stage]);
  };
  pipeline<Math>(ceil_div(heads.keys_seen(at.first + kOwnRows<Math>), kStep), fetch, compute);
  store_rows<Math>(heads.query_rows(p.dq, at.b, at.h, at.first), dq, {{heads.scale, heads.scale}});
}

template <class Math>
struct KeyTiles {
  TileOf<Math> k, v;
  struct Stage {
    TileOf<Math, Math::kGradStep> q, dout;
    float largest[Math::kGradStep], norm[Math::kGradStep], delta[Math::kGradStep];
  } stages[Math::kStages];
};

// dv = P^T * dout and dk = dS^T * q * scale, over all the query heads that share this key head.
template <class Math>
__global__ void __launch_bounds__(Math::kThreads, 2)
    key_grad_kernel(const AttentionGrad p, const float* deltas) {
  constexpr int kStep = Math::kGradStep;
  const Heads heads{p};
  const Place at = own_place<Math>(p.kv_heads, heads.keys, false);
  const int key = at.first + warp_row(), first_seeing = max(at.first - heads.diagonal, 0);
  const int steps_per_head = ceil_div(max(heads.queries - first_seeing, 0), kStep);
  const auto head_at = [&](int step) { return at.h * heads.group + step / steps_per_head; };
  const auto query_at = [&](int step) { return first_seeing + step % steps_per_head * kStep; };
  auto& tiles = shared<KeyTiles<Math>>();
  Fragment<Math::kHeadSize> dk, dv;

  Math::fetch(tiles.k, heads.key_rows(p.k, at.b, at.h, at.first));
  Math::fetch(tiles.v, heads.key_rows(p.v, at.b, at.h, at.first));
  const auto fetch = [&](int stage, int step) {
    auto& in = tiles.stages[stage];
    const int h = head_at(step), query = query_at(step), own = threadIdx.x, i = query + own;
    Math::fetch(in.q, heads.query_rows(p.q, at.b, h, query));
    Math::fetch(in.dout, heads.query_rows(p.dout, at.b, h, query));
    if (own >= kStep) return;
    Math::fetch(in.largest[own], p.row_max(at.b, h), i, heads.queries);
    Math::fetch(in.norm[own], p.row_norm(at.b, h), i, heads.queries);
    Math::fetch(in.delta[own], deltas + (at.b * p.heads + h) * p.queries, i, heads.queries);
  };
  const auto compute = [&](int stage, int step) {
    if (key >= heads.keys) return;
    const auto& in = tiles.stages[stage];
    Fragment<kStep> weights = Math::times_transposed(tiles.k, in.q);
    heads.to_scores<true>(weights, at.b, head_at(step), query_at(step), key);
    weights.for_each([&](float& s, int, int i) { s = exp_below(s, in.largest[i]) * in.norm[i]; });
    Math::add_product(dv, weights, in.dout);
    weights.for_each([&](float& s, int, int i, float dp) { s *= dp - in.delta[i]; },
                     Math::times_transposed(tiles.v, in.dout));
    Math::add_product(dk, weights, in.q);
  };
  pipeline<Math>(heads.group * steps_per_head, fetch, compute);
  store_rows<Math>(heads.key_rows(p.dk, at.b, at.h, at.first), dk, {{heads.scale, heads.scale}});
  store_rows<Math>(heads.key_rows(p.dv, at.b, at.h, at.first), dv, {{1, 1}});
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
  constexpr int kRows = kOwnRows<Math>, kCols = Math::kGradStep;
  const Heads heads{p};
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
  Fragment<kCols> sum;
  for (int b = 0; b < axes.batch.steps() && !axes.key.is_summed; ++b) {
    for (int i = 0; i < axes.head.steps() * axes.query.steps(); ++i) {
      const Place at{batch + b, head + i / axes.query.steps(),
                     query + i % axes.query.steps() * kRows};
      const QueryStats stats(p, p.dout, at.b, at.h, at.first + warp_row());
      tiles.fetch_queries(heads, p.dout, at);
      tiles.fetch_keys(heads, at, 0, key);
      Math::wait();
      __syncthreads();
      sum.for_each([](float& total, int, int, float ds) { total += ds; },
                   tiles.score_grads(heads, at, stats, 0, key));
      __syncthreads();
    }
  }

  // What is left is to sum the tile's own rows, if those are broadcast.
  auto& tile = shared<float[kRows][kCols + 1]>();
  static_assert(sizeof tile <= sizeof tiles);
  sum.for_each([&](float ds, int half, int col) { tile[warp_row() + sum.row(half)][col] = ds; });
  __syncthreads();
  const int rows = axes.query.is_summed ? 1 : min(kRows, heads.queries - query);
  const int cols = axes.key.is_summed ? 1 : min(kCols, heads.keys - key);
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
  with_math(p, are_aligned(p.dout.span, p.dq.span, p.dk.span, p.dv.span), [&](auto math) {
    using Math = decltype(math);
    const Grid queries = grid_over<Math>(p, p.heads, p.queries, sizeof(QueryTiles<Math>));
    const Grid keys = grid_over<Math>(p, p.kv_heads, p.keys, sizeof(KeyTiles<Math>));
    launch(query_grad_kernel<Math>, queries, stream, p, deltas);
    launch(key_grad_kernel<Math>, keys, stream, p, deltas);
  });
}

void msf::backend::run(const AttentionBiasGrad& p, void* stream) {
  using namespace cuda;
  if (p.bias_numel == 0) return;
  with_math(p, are_aligned(p.dout.span), [&](auto math) {
    using Math = decltype(math);
    const auto axis = [](int64_t length, int64_t tile, int64_t stride) {
      return BiasAxis{static_cast<int>(ceil_div(length, tile)), stride == 0};
    };
    const BiasAxes axes{axis(p.batch, 1, p.bias.batch), axis(p.heads, 1, p.bias.head),
                        axis(p.queries, kOwnRows<Math>, p.bias.row),
                        axis(p.keys, Math::kGradStep, p.bias.col)};
    const int64_t blocks =
        int64_t{axes.batch.blocks()} * axes.head.blocks() * axes.query.blocks() * axes.key.blocks();
    launch(bias_grad_kernel<Math>, {blocks, Math::kThreads, sizeof(QueryTiles<Math>)}, stream, p,
           axes);
  });
}

int64_t msf::backend::attention_grad_workspace(int64_t query_rows) { return query_rows; }

MSF_ATTENTION_ENTRY_POINTS(AttentionGrad)
MSF_ATTENTION_ENTRY_POINTS(AttentionBiasGrad)
