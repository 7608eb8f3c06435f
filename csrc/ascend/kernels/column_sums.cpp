// Adds up the rows of partial sums that the cores of an earlier kernel left, in a fixed order.
#include "ascend/kernels/vector_core.h"

namespace msf::ascend {

__aicore__ inline void column_sums(TPipe& pipe, const MsfColumnSums& args) {
  VectorCore core(pipe);
  const Floats sums = core.allocate(kStrip), row = core.allocate(kStrip);
  const Share strips = share_of(args.strips, GetBlockIdx());
  for (int64_t col = strips.begin * kStrip; col < strips.end * kStrip; col += kStrip) {
    const Floats sum = sums.first(lesser(kStrip, args.cols - col)).fill(0);
    for (int64_t part = 0; part < args.parts; ++part) {
      sum.plus(core.load(row.first(sum.count), args.partials, part * args.cols + col));
    }
    core.store(args.sums, col, sum);
  }
}

}  // namespace msf::ascend

extern "C" __global__ __aicore__ void msf_column_sums(MsfColumnSums args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  msf::ascend::column_sums(pipe, args);
}
