#include "ascend/kernels/trust_ratios.h"

extern "C" __global__ __aicore__ void msf_lars_step(MsfLars args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  using namespace msf::ascend;
  TPipe pipe;
  VectorCore core(pipe);
  const TrustRatios ratios{core, args, core.allocate()};
  update<msf::LarsStepRule>(core, args.batch, args.settings, ratios);
}
