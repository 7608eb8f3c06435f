// The harness of multi-tensor ops: runs a rule (core/rule.h) over a batch, of whose tiles each core
// takes one run. A rule's operands and its own scratch share the seven tiles of a VectorCore.
#pragma once

#include "ascend/kernels/vector_core.h"

namespace msf::ascend {

// This core's tiles of one entry, counted from the entry's start.
struct Part {
  const MsfSpan* spans;
  MsfExtent extent;
  Share tiles;
};

__aicore__ inline Part own_part(const MsfBatch& batch, int64_t slot) {
  const Share own = share_of(batch.tiles, GetBlockIdx());
  const MsfExtent& extent = batch.extents[slot];
  const int64_t start = extent.first_tile - batch.extents[0].first_tile;
  const int64_t tiles = tiles_in(extent.numel, kTile);
  return {batch.spans + slot * batch.width,
          extent,
          {clamped(own.begin - start, 0, tiles), clamped(own.end - start, 0, tiles)}};
}

// For each of this core's tiles: loads what the rule reads, applies it, and then calls
// keep(operand, its values, the part, the tile) for each operand.
template <class Rule, class Keep, class... Settings>
__aicore__ inline void sweep(VectorCore& core, const MsfBatch& batch, const Keep& keep,
                             const Settings&... settings) {
  WholeTile operands[Rule::kCount];
  for (WholeTile& operand : operands) operand.floats = core.allocate(), operand.test = core.test;
  for (int64_t slot = 0; slot < batch.count; ++slot) {
    const Part part = own_part(batch, slot);
    if (part.tiles.begin == part.tiles.end) continue;
    const Rule rule(batch.first_tensor + slot, settings...);
    if (!rule.acts()) continue;
    for (int64_t tile = part.tiles.begin; tile < part.tiles.end; ++tile) {
      for (int i = 0; i < Rule::kCount; ++i) {
        operands[i].floats.count = lesser(kTile, part.extent.numel - tile * kTile);
        if (Rule::allows(kRead, i) && rule.uses(i))
          core.load(operands[i].floats, part.spans[i], tile * kTile);
      }
      call(rule, operands);
      for (int i = 0; i < Rule::kCount; ++i) {
        if (rule.uses(i)) keep(i, operands[i].floats, part, tile);
      }
    }
  }
}

template <class Rule>
struct StoreWritten {
  VectorCore& core;

  __aicore__ inline void operator()(int operand, const Floats& x, const Part& part,
                                    int64_t tile) const {
    if (Rule::allows(kWritten, operand)) core.store(part.spans[operand], tile * kTile, x);
  }
};

template <class Rule>
struct StoreSquares {
  VectorCore& core;
  const MsfSquares& squares;

  __aicore__ inline void operator()(int operand, const Floats& x, const Part& part,
                                    int64_t tile) const {
    if (operand >= Rule::kSummed) return;
    const int64_t at = operand * squares.tiles + part.extent.first_tile + tile;
    core.store(squares.sums, at, core.sum(x.times(x)));
  }
};

// Applies Rule(the entry's number, settings...), and stores what it writes.
template <class Rule, class... Settings>
__aicore__ inline void update(VectorCore& core, const MsfBatch& batch,
                              const Settings&... settings) {
  sweep<Rule>(core, batch, StoreWritten<Rule>{core}, settings...);
}

// The first pass of a norm: the sums of the squares of each summed operand, as the rule leaves it.
template <class Rule, class... Settings>
__aicore__ inline void sum_squares(VectorCore& core, const MsfBatch& batch,
                                   const MsfSquares& squares, const Settings&... settings) {
  sweep<Rule>(core, batch, StoreSquares<Rule>{core, squares}, settings...);
}

// The second pass: an operand's norm over some of the list's tiles.
__aicore__ inline float norm(VectorCore& core, const MsfSquares& squares, int operand,
                             const Share& tiles, const Floats& scratch) {
  float total = 0;
  for (int64_t tile = tiles.begin; tile < tiles.end; tile += kTile) {
    const Floats sums = scratch.first(lesser(kTile, tiles.end - tile));
    total += core.value(core.sum(core.load(sums, squares.sums, operand * squares.tiles + tile)));
  }
  return core.root(total);
}

}  // namespace msf::ascend
