// What a cube core and its two vector cores agree on: the problem, and how they pass matrices.
#pragma once

#include "ascend/attention_arguments.h"
#include "ascend/kernels/common.h"
#include "core/options.h"

namespace msf::ascend {

constexpr int32_t kOwnQueries = kQueryTile / 2;  // Of a vector core.

// A tile of one head's scores.
struct Place {
  int64_t batch, head, query, key;
};

class Heads {
 public:
  __aicore__ inline explicit Heads(const MsfAttention& args)
      : args(args), group(args.heads / args.kv_heads), size(args.head_size) {
    const int64_t causal = setting<int64_t>(args.causal);
    diagonal = causal == kTopLeft       ? 0
               : causal == kBottomRight ? args.keys - args.queries
                                        : args.keys;
  }

  const MsfAttention& args;
  const int64_t group;
  const int32_t size;
  int64_t diagonal;  // Query i sees key j when j <= i + diagonal.

  __aicore__ inline float scale() const {
    return args.given_scale ? setting<float>(args.given_scale)
           : size == 64     ? 0.125f
                            : 0.0883883476f;
  }

  __aicore__ inline Place query_tile(int64_t index, int32_t height) const {
    const int64_t tiles = tiles_in(args.queries, height), head = index / tiles;
    return {head / args.heads, head % args.heads, index % tiles * height, 0};
  }

  // At least one, so that a tile with no key takes the same path to its zeros.
  __aicore__ inline int64_t key_steps(const Place& at, int32_t width) const {
    const int64_t seen = lesser(lesser(at.query + kQueryTile, args.queries) + diagonal, args.keys);
    return seen > 0 ? tiles_in(seen, width) : 1;
  }

  __aicore__ inline int32_t queries_at(const Place& at, int32_t most) const {
    return clamped(args.queries - at.query, 0, most);
  }
  __aicore__ inline int32_t keys_at(const Place& at, int32_t most) const {
    return clamped(args.keys - at.key, 0, most);
  }

  __aicore__ inline Rows query_rows(const MsfMatrices& m, const Place& at, int32_t most) const {
    return {first(m, at.batch, at.head, at.query), m.row, queries_at(at, most), size};
  }
  __aicore__ inline Rows key_rows(const MsfMatrices& m, const Place& at, int32_t most) const {
    return {first(m, at.batch, at.head / group, at.key), m.row, keys_at(at, most), size};
  }
  __aicore__ static inline MsfSpan first(const MsfMatrices& m, int64_t b, int64_t h, int64_t i) {
    return offset(m.span, b * m.batch + h * m.head + i * m.row);
  }

  // Where a query's value is, among `kinds` values for each query of each head.
  __aicore__ inline int64_t per_query(const Place& at, int64_t kind, int64_t kinds) const {
    return ((at.batch * args.heads + at.head) * kinds + kind) * args.queries + at.query;
  }
};

// Alternate steps have slots of their own, so one side can work a step ahead of the other.
class Exchange {
 public:
  enum Flag : uint16_t { kScoresReady, kWeightsReady, kOutputReady };

  __aicore__ inline Exchange(const MsfAttention& args, int64_t cube)
      : base_(args.exchange + cube * kExchangeBytes), narrow_(args.q.span.dtype) {}

  // Two kinds of float matrix, from the cube core, and two of 16-bit ones, to it.
  __aicore__ inline Rows products(int32_t kind, int64_t step, int32_t width) const {
    return slot(kind, step, width, static_cast<int64_t>(DType::F32));
  }
  __aicore__ inline Rows factors(int32_t kind, int64_t step, int32_t width) const {
    return slot(2 + kind, step, width, narrow_);
  }

  __aicore__ static inline Rows own_half(const Rows& rows) {
    const int64_t skipped = GetSubBlockIdx() * kOwnQueries * rows.stride;
    return {offset(rows.first, skipped), rows.stride, kOwnQueries, rows.width};
  }

  // A signal leaves once the pipe has finished its writes. The cube core waits for both others.
  __aicore__ static inline void from_cube(Flag flag) { CrossCoreSetFlag<2, PIPE_FIX>(flag); }
  __aicore__ static inline void from_vector(Flag flag) { CrossCoreSetFlag<2, PIPE_MTE3>(flag); }
  __aicore__ static inline void wait(Flag flag) { CrossCoreWaitFlag(flag); }

 private:
  __aicore__ inline Rows slot(int32_t kind, int64_t step, int32_t width, int64_t dtype) const {
    return {{base_ + (2 * kind + step % 2) * kSlotBytes, dtype}, width, kQueryTile, width};
  }

  const uint64_t base_;
  const int64_t narrow_;
};

// Tiles are dealt in turn, not in runs, because under a causal mask their cost grows along a head.
template <class Side>
__aicore__ inline void run_side(TPipe& pipe, const MsfAttention& args, int64_t cube) {
  Side side(pipe, args, cube);
  for (int64_t tile = cube; tile < args.tiles.count; tile += args.tiles.cores) side.process(tile);
}

template <template <class> class CubeSide, class VectorSide>
__aicore__ inline void run_sides(TPipe& pipe, const MsfAttention& args) {
  if ASCEND_IS_AIV {
    run_side<VectorSide>(pipe, args, GetBlockIdx() / 2);
  }
  if ASCEND_IS_AIC {
    if (dtype_of(args.q.span) == DType::F16) {
      run_side<CubeSide<half>>(pipe, args, GetBlockIdx());
    } else {
      run_side<CubeSide<bfloat16_t>>(pipe, args, GetBlockIdx());
    }
  }
}

}  // namespace msf::ascend
