// Each query's delta = dout . out, which both backward kernels need.
#include "ascend/kernels/attention_scores.h"

namespace msf::ascend {

__aicore__ inline void attention_deltas(TPipe& pipe, const MsfAttention& args) {
  const Heads heads(args);
  VectorCore core(pipe);
  const RowOps rows(core);
  const Floats out = core.allocate(kOwnQueries * heads.size), dout = core.allocate(out.count);
  const Floats deltas = core.allocate(kOwnQueries);
  const Share tiles = share_of(args.tiles, GetBlockIdx());
  for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
    const Place at = heads.query_tile(tile, kOwnQueries);
    core.load(out, heads.query_rows(args.out, at, kOwnQueries));
    rows.sums(deltas, out.times(core.load(dout, heads.query_rows(args.dout, at, kOwnQueries))));
    core.store(args.deltas, heads.per_query(at, 0, 1),
               deltas.first(heads.queries_at(at, kOwnQueries)));
  }
}

}  // namespace msf::ascend

extern "C" __global__ __aicore__ void msf_attention_deltas(MsfAttention args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  msf::ascend::attention_deltas(pipe, args);
}
