#pragma once

#include "ascend/kernels/multi_tensor.h"
#include "core/lars_rule.h"

namespace msf::ascend {

// Each core works out the ratios of its own tensors, which spares a third launch.
struct TrustRatios {
  VectorCore& core;
  const MsfLars& args;
  Floats scratch;

  __aicore__ inline float operator[](int64_t tensor) const {
    const Lars lars(tensor, args.settings);
    if (!lars.adapts) return 1;  // Its squares were never summed.
    const MsfExtent& extent = args.batch.extents[tensor - args.batch.first_tensor];
    const Share tiles{extent.first_tile, extent.first_tile + tiles_in(extent.numel, kTile)};
    const float weight_norm = norm(core, args.squares, /*operand=*/0, tiles, scratch);
    const float grad_norm = norm(core, args.squares, /*operand=*/1, tiles, scratch);
    return lars.trust_ratio(weight_norm, grad_norm);
  }
};

}  // namespace msf::ascend
