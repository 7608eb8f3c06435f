#include "ascend/kernels/multi_tensor.h"

namespace msf::ascend {

// Half a tile at a time, because a tile of int64 would not fit the queue.
__aicore__ inline void copy_integers(VectorCore& core, const Part& part) {
  const MsfSpan &target = part.spans[0], &source = part.spans[1];
  const int64_t end = lesser(part.tiles.end * kTile, part.extent.numel);
  for (int64_t at = part.tiles.begin * kTile; at < end; at += kTile / 2) {
    const int32_t count = lesser(kTile / 2, end - at);
    core.copy({offset(target, at), count, 1, count}, {offset(source, at), count, 1, count});
  }
}

}  // namespace msf::ascend

extern "C" __global__ __aicore__ void msf_copy_integers(MsfCopy args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  using namespace msf::ascend;
  TPipe pipe;
  VectorCore core(pipe);
  if (value_of(args.condition) == 0) return;
  for (int64_t slot = 0; slot < args.batch.count; ++slot)
    copy_integers(core, own_part(args.batch, slot));
}
