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

extern "C" __global__ __aicore__ void msf_lars_squares(MsfLars args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  using namespace msf::ascend;
  TPipe pipe;
  VectorCore core(pipe);
  sum_squares<msf::LarsNorms>(core, args.batch, args.squares, args.settings);
}

void msf_launch_lars_squares(void* stream, const MsfLars* args) {
  MSF_LAUNCH(msf_lars_squares, args->batch.tiles.cores, stream, *args);
}

extern "C" __global__ __aicore__ void msf_lars_scale(MsfLars args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  using namespace msf::ascend;
  TPipe pipe;
  VectorCore core(pipe);
  const TrustRatios ratios{core, args, core.allocate()};
  update<msf::LarsScaleRule>(core, args.batch, args.settings, ratios);
}

void msf_launch_lars_scale(void* stream, const MsfLars* args) {
  MSF_LAUNCH(msf_lars_scale, args->batch.tiles.cores, stream, *args);
}

extern "C" __global__ __aicore__ void msf_lars_step(MsfLars args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  using namespace msf::ascend;
  TPipe pipe;
  VectorCore core(pipe);
  const TrustRatios ratios{core, args, core.allocate()};
  update<msf::LarsStepRule>(core, args.batch, args.settings, ratios);
}

void msf_launch_lars_step(void* stream, const MsfLars* args) {
  MSF_LAUNCH(msf_lars_step, args->batch.tiles.cores, stream, *args);
}
