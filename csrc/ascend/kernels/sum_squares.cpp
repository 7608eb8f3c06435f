#include "ascend/kernels/multi_tensor.h"

extern "C" __global__ __aicore__ void msf_sum_squares(MsfSumSquares args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  using namespace msf::ascend;
  TPipe pipe;
  VectorCore core(pipe);
  sum_squares<msf::Unchanged>(core, args.batch, args.squares);
}
