#include "core/accumulate.h"
#include "aclrtlaunch_msf_accumulate.h"
#include "ascend/host/launch.h"
#include "core/entry_point.h"

void msf::backend::run(const ClipAndAccumulate& p, void* context) {
  using namespace ascend;
  run(p.norm_of_grads(), context);
  for (const MsfBatch& batch : Batches(p.sums_and_grads)) {
    launch(aclrtlaunch_msf_accumulate, batch.tiles.cores, context,
           {batch, number_at(p.norm), number_at(p.clip_norm)});
  }
}

MSF_ENTRY_POINT(ClipAndAccumulate)
