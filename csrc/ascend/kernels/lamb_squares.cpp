#include "ascend/kernels/multi_tensor.h"
#include "core/step_rule.h"

extern "C" __global__ __aicore__ void msf_lamb_squares(MsfStep args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  using namespace msf::ascend;
  TPipe pipe;
  VectorCore core(pipe);
  sum_squares<msf::LambNorms>(core, args.batch, args.squares, args.settings);
}
