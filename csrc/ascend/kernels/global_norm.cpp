#include "ascend/kernels/multi_tensor.h"

extern "C" __global__ __aicore__ void msf_sum_squares(MsfSumSquares args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  using namespace msf::ascend;
  TPipe pipe;
  VectorCore core(pipe);
  sum_squares<msf::Unchanged>(core, args.batch, args.squares);
}

void msf_launch_sum_squares(void* stream, const MsfSumSquares* args) {
  MSF_LAUNCH(msf_sum_squares, args->batch.tiles.cores, stream, *args);
}

extern "C" __global__ __aicore__ void msf_global_norm(MsfGlobalNorm args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  using namespace msf::ascend;
  TPipe pipe;
  VectorCore core(pipe);
  const Floats scratch = core.allocate();
  const float found = norm(core, args.squares, /*operand=*/0, {0, args.squares.tiles}, scratch);
  core.store(args.norm, 0, scratch.first(1).fill(found));
}

void msf_launch_global_norm(void* stream, const MsfGlobalNorm* args) {
  MSF_LAUNCH(msf_global_norm, 1, stream, *args);
}
