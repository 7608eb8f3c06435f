#include "ascend/kernels/trust_ratios.h"
#include "core/step_rule.h"

extern "C" __global__ __aicore__ void msf_adam_step(MsfStep args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  using namespace msf::ascend;
  TPipe pipe;
  VectorCore core(pipe);
  update_with_trust<msf::LambNorms, msf::AdamRule>(core, args);
}
