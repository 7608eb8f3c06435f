#include "ascend/kernels/multi_tensor.h"
#include "core/copy_rule.h"

extern "C" __global__ __aicore__ void msf_copy(MsfCopy args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  using namespace msf::ascend;
  TPipe pipe;
  VectorCore core(pipe);
  update<msf::CopyRule>(core, args.batch, args.condition);
}
