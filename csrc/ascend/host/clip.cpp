#include "core/clip.h"
#include "aclrtlaunch_msf_clip.h"
#include "ascend/host/launch.h"
#include "core/entry_point.h"

void msf::backend::run(const ClipByNorm& p, void* context) {
  using namespace ascend;
  for (const MsfBatch& batch : Batches(p.x_and_y)) {
    launch(aclrtlaunch_msf_clip, batch.tiles.cores, context,
           {batch, number_at(p.norm), number_at(p.clip_norm)});
  }
}

void msf::backend::run(const ClipByGlobalNorm& p, void* context) {
  const GlobalNorm measuring = p.norm_in_workspace();
  run(measuring, context);
  run(ClipByNorm(p, measuring.norm), context);
}

MSF_ENTRY_POINT(ClipByGlobalNorm)
MSF_ENTRY_POINT(ClipByNorm)
