#include "core/global_norm.h"
#include "aclrtlaunch_msf_global_norm.h"
#include "aclrtlaunch_msf_sum_squares.h"
#include "ascend/host/launch.h"
#include "core/entry_point.h"

void msf::backend::run(const GlobalNorm& p, void* context) {
  using namespace ascend;
  const Batches batches(p.x);
  const MsfSquares squares{of(p.scratch.workspace(batches.tiles + 1)), batches.tiles};
  for (const MsfBatch& batch : batches) {
    launch(aclrtlaunch_msf_sum_squares, batch.tiles.cores, context, {batch, squares});
  }
  launch(aclrtlaunch_msf_global_norm, /*blocks=*/1, context, {squares, of(p.norm)});
}

MSF_ENTRY_POINT(GlobalNorm)
