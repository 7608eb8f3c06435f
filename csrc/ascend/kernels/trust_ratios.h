// The second launch of LARS and LAMB. Each core works out the trust ratios of its own tensors,
// which spares a third.
#pragma once

#include "ascend/kernels/multi_tensor.h"

namespace msf::ascend {

// They are 1 where no squares were summed.
template <class Norms, class Args>
struct RatiosFromSquares {
  VectorCore& core;
  const Args& args;
  Floats scratch;

  __aicore__ inline float operator[](int64_t tensor) const {
    if (args.squares.tiles == 0) return 1;
    const Norms rule(tensor, args.settings);
    if (!rule.acts()) return 1;
    const MsfExtent& extent = args.batch.extents[tensor - args.batch.first_tensor];
    const Share tiles{extent.first_tile, extent.first_tile + tiles_in(extent.numel, kTile)};
    const float weight_norm = norm(core, args.squares, /*operand=*/0, tiles, scratch);
    const float step_norm = norm(core, args.squares, /*operand=*/1, tiles, scratch);
    return rule.trust_ratio(weight_norm, step_norm);
  }
};

template <class Norms, class Rule, class Args>
__aicore__ inline void update_with_trust(VectorCore& core, const Args& args) {
  const RatiosFromSquares<Norms, Args> ratios{core, args, core.allocate()};
  update<Rule>(core, args.batch, args.settings, ratios);
}

}  // namespace msf::ascend
