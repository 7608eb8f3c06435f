#include "ascend/kernels/trust_ratios.h"

extern "C" __global__ __aicore__ void msf_lars_scale(MsfLars args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  using namespace msf::ascend;
  TPipe pipe;
  VectorCore core(pipe);
  const TrustRatios ratios{core, args, core.allocate()};
  update<msf::LarsScaleRule>(core, args.batch, args.settings, ratios);
}
