// What a cube core and its two vector cores agree on: the problem, and how they pass matrices.
#pragma once

#include "ascend/attention_arguments.h"
#include "ascend/kernels/common.h"
#include "core/options.h"

namespace msf::ascend {

__aicore__ inline int32_t at_most(int64_t count, int32_t most) { return clamped(count, 0, most); }

// A tile of one head's scores. It may reach past the last query and the last key.
struct Place {
  int64_t batch, head, query, key;
  int32_t height, width;

  __aicore__ inline Place rows(int32_t first, int32_t most) const {
    return {batch, head, query + first, key, at_most(height - first, most), width};
  }
  __aicore__ inline Place columns(int32_t first, int32_t most) const {
    return {batch, head, query, key + first, height, at_most(width - first, most)};
  }
  __aicore__ inline Place own_half() const {
    return rows(GetSubBlockIdx() * height / 2, height / 2);
  }
};

__aicore__ inline Rows rows_of(const Rows& x, int32_t first, int32_t most) {
  return {offset(x.first, first * x.stride), x.stride, at_most(x.count - first, most), x.width};
}
__aicore__ inline Rows columns_of(const Rows& x, int32_t first, int32_t most) {
  return {offset(x.first, first), x.stride, x.count, at_most(x.width - first, most)};
}
__aicore__ inline Rows own_half(const Rows& x) {
  return rows_of(x, GetSubBlockIdx() * x.count / 2, x.count / 2);
}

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

  // The last tile of a head is cut short, to whole fractals of the cube.
  __aicore__ inline int32_t height_from(int64_t query, int32_t most) const {
    return clamped(tiles_in(args.queries - query, 16) * 16, 16, most);
  }

  // A tile of queries, against the first key.
  __aicore__ inline Place query_tile(int64_t index, int32_t height) const {
    const int64_t tiles = tiles_in(args.queries, height), head = index / tiles;
    const int64_t query = index % tiles * height;
    return {head / args.heads, head % args.heads, query, 0, height_from(query, height), 0};
  }

  // How many keys these queries see, in whole repeats of a vector core. At least one repeat, so
  // that queries with no key take the same path to their zeros.
  __aicore__ inline int64_t keys_seen(const Place& at) const {
    const int64_t seen = lesser(lesser(at.query + at.height, args.queries) + diagonal, args.keys);
    return seen > 0 ? tiles_in(seen, 64) * 64 : 64;
  }

  __aicore__ inline int32_t queries_at(const Place& at) const {
    return at_most(args.queries - at.query, at.height);
  }
  __aicore__ inline int32_t keys_at(const Place& at) const {
    return at_most(args.keys - at.key, at.width);
  }

  __aicore__ inline Rows query_rows(const MsfMatrices& m, const Place& at) const {
    return {first(m, at.batch, at.head, at.query), m.row, queries_at(at), size};
  }
  __aicore__ inline Rows key_rows(const MsfMatrices& m, const Place& at) const {
    return {first(m, at.batch, at.head / group, at.key), m.row, keys_at(at), size};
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
  enum Slot : int64_t { kWide = 0, kNarrow = kWideSlot };  // Where each starts, in elements.

  __aicore__ inline Exchange(const MsfAttention& args, int64_t cube)
      : base_(args.exchange + cube * kExchangeBytes), dtype_(args.q.span.dtype) {}

  // Floats come from the cube core, and 16-bit values go to it.
  __aicore__ inline Rows products(Slot slot, int64_t step, int32_t height, int32_t width) const {
    const MsfSpan floats{start(step), static_cast<int64_t>(DType::F32)};
    return {offset(floats, slot), width, height, width};
  }
  __aicore__ inline Rows products(Slot slot, int64_t step, const Place& at) const {
    return products(slot, step, at.height, at.width);
  }
  __aicore__ inline Rows factors(Slot slot, int64_t step, const Place& at) const {
    const MsfSpan halves{start(step) + (kWideSlot + kNarrowSlot) * sizeof(float), dtype_};
    return {offset(halves, slot), at.width, at.height, at.width};
  }

  // A signal leaves once the pipe has finished its writes. The cube core waits for both others.
  __aicore__ static inline void from_cube(Flag flag, int64_t step) {
    CrossCoreSetFlag<2, PIPE_FIX>(id(flag, step));
  }
  __aicore__ static inline void from_vector(Flag flag, int64_t step) {
    CrossCoreSetFlag<2, PIPE_MTE3>(id(flag, step));
  }
  __aicore__ static inline void wait(Flag flag, int64_t step) { CrossCoreWaitFlag(id(flag, step)); }

 private:
  // CANN's guide forbids setting one id twice in a row, so alternate steps have their own.
  __aicore__ static inline uint16_t id(Flag flag, int64_t step) { return 2 * flag + step % 2; }
  __aicore__ inline uint64_t start(int64_t step) const { return base_ + step % 2 * kStepBytes; }

  const uint64_t base_;
  const int64_t dtype_;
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
