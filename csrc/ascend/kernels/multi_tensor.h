// The harness under EMA, LARS and clipping: each core takes one run of a batch's tiles.
#pragma once

#include "ascend/kernels/vector_core.h"

namespace msf::ascend {

// Numbers count across the whole list.
struct Tile {
  int64_t tensor, index, begin;
  int32_t numel;
};

// Calls op.begin(listed, its number) for each tensor of which this core has a part, and then
// op.process(listed, tile) for each tile of that part.
template <class Op>
__aicore__ inline void for_each_tile(const MsfBatch& batch, Op& op) {
  const Share own = share_of(batch.tiles, GetBlockIdx());
  for (int64_t slot = 0; slot < batch.count; ++slot) {
    const MsfListed& t = batch.tensors[slot];
    const int64_t start = t.first_tile - batch.tensors[0].first_tile,
                  tiles = tiles_in(t.numel, kTile);
    const int64_t first = clamped(own.begin - start, 0, tiles),
                  end = clamped(own.end - start, 0, tiles);
    if (first < end) op.begin(t, batch.first_tensor + slot);
    for (int64_t i = first; i < end; ++i) {
      const int32_t numel = lesser(kTile, t.numel - i * kTile);
      op.process(t, Tile{batch.first_tensor + slot, t.first_tile + i, i * kTile, numel});
    }
  }
}

// The first pass of a norm. It overwrites `x`.
__aicore__ inline void store_squares(VectorCore& core, const MsfSpan& squares, const Tile& tile,
                                     const Floats& x) {
  core.store(squares, tile.index, core.sum(x.times(x)));
}

// The second pass, over `tiles` partial sums from `first` on.
__aicore__ inline float norm(VectorCore& core, const MsfSpan& squares, int64_t first, int64_t tiles,
                             const Floats& scratch) {
  float total = 0;
  for (int64_t done = 0; done < tiles; done += kTile) {
    const Floats part = scratch.first(lesser(kTile, tiles - done));
    total += core.value(core.sum(core.load(part, squares, first + done)));
  }
  return core.root(total);
}

}  // namespace msf::ascend
