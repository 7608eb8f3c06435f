// Adds up the rows of partial sums that the cores of an earlier kernel left, in a fixed order.
#include "ascend/kernels/row_tile.h"

namespace msf::ascend {

__aicore__ inline void column_sums(TPipe& pipe, const MsfColumnSums& args) {
  constexpr int32_t kPartsAtOnce = kTile / kStrip;
  VectorCore core(pipe);
  const Floats sums = core.allocate(kStrip), parts = core.allocate();
  const Share strips = share_of(args.strips, GetBlockIdx());
  for (int64_t col = strips.begin * kStrip; col < strips.end * kStrip; col += kStrip) {
    const Floats sum = sums.first(lesser(kStrip, args.cols - col)).fill(0);
    const int32_t pitch = VectorCore::pitch_of(args.partials, sum.count);
    for (int64_t part = 0; part < args.parts; part += kPartsAtOnce) {
      const int32_t count = lesser(kPartsAtOnce, args.parts - part);
      core.load(parts,
                {offset(args.partials, part * args.cols + col), args.cols, count, sum.count});
      sum.plus(RowTile{parts.at, count, sum.count, pitch}.column_sums());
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
