// Each query's delta = dout . out, which both backward kernels need.
#include "ascend/kernels/attention_rows.h"
#include "ascend/kernels/attention_tile.h"

namespace msf::ascend {

__aicore__ inline void attention_deltas(TPipe& pipe, const MsfAttention& args) {
  const Heads heads(args);
  VectorCore core(pipe);
  const RowOps rows(core);
  const Floats out = core.allocate(), dout = core.allocate(), deltas = core.allocate(kOwnQueries);
  const int32_t at_once = rows_in_tile(heads.size);
  const Share tiles = share_of(args.tiles, GetBlockIdx());
  for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
    const Place whole = heads.query_tile(tile, kOwnQueries);
    for (int32_t row = 0; row < heads.queries_at(whole); row += at_once) {
      const Place at = whole.rows(row, at_once);
      const Matrix terms = shaped(out, at.height, heads.size);
      core.load(terms, heads.query_rows(args.out, at));
      terms.times(core.load(dout, heads.query_rows(args.dout, at)));
      rows.sums(deltas, terms);
      core.store(args.deltas, heads.per_query(at, 0, 1), deltas.first(heads.queries_at(at)));
    }
  }
}

}  // namespace msf::ascend

extern "C" __global__ __aicore__ void msf_attention_deltas(MsfAttention args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  msf::ascend::attention_deltas(pipe, args);
}
