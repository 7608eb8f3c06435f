#include "ascend/kernels/multi_tensor.h"

extern "C" __global__ __aicore__ void msf_global_norm(MsfGlobalNorm args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  using namespace msf::ascend;
  TPipe pipe;
  VectorCore core(pipe);
  const Floats scratch = core.allocate();
  const float found = norm(core, args.squares, /*operand=*/0, {0, args.squares.tiles}, scratch);
  core.store(args.norm, 0, scratch.first(1).fill(found));
}
