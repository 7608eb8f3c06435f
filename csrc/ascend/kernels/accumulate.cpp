#include "ascend/kernels/multi_tensor.h"
#include "core/accumulate_rule.h"

extern "C" __global__ __aicore__ void msf_accumulate(MsfClip args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  using namespace msf::ascend;
  TPipe pipe;
  VectorCore core(pipe);
  update<msf::AccumulateRule>(core, args.batch, args.norm, args.clip_norm);
}
