#include "core/global_norm.h"
#include "ascend/host/launch.h"
#include "core/entry_point.h"

void msf::backend::run(const GlobalNorm& p, void* context) {
  using namespace ascend;
  const Batches batches(p.x);
  const MsfSquares squares{of(p.scratch.workspace(batches.tiles + 1)), batches.tiles};
  for (const MsfBatch& batch : batches) launch(msf_launch_sum_squares, context, {batch, squares});
  launch(msf_launch_global_norm, context, {squares, of(p.norm)});
}

MSF_ENTRY_POINT(GlobalNorm)
