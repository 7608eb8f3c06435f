#include "core/ema.h"
#include "aclrtlaunch_msf_ema.h"
#include "ascend/host/launch.h"
#include "core/entry_point.h"

void msf::backend::run(const EmaUpdate& p, void* context) {
  using namespace ascend;
  for (const MsfBatch& batch : Batches(p.pairs.floats)) {
    launch(aclrtlaunch_msf_ema, batch.tiles.cores, context, {batch, number_at(p.rate)});
  }
  run(p.copy_of_integers(), context);
}

MSF_ENTRY_POINT(EmaUpdate)
