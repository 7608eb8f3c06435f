#include "core/clip.h"
#include "ascend/host/launch.h"
#include "core/entry_point.h"

void msf::backend::run(const ClipByGlobalNorm& p, void* context) {
  using namespace ascend;
  const GlobalNorm measuring = p.norm_in_workspace();
  run(measuring, context);
  for (const MsfBatch& batch : Batches(p.x_and_y)) {
    launch(msf_launch_clip, context, {batch, number_at(measuring.norm), number_at(p.clip_norm)});
  }
}

MSF_ENTRY_POINT(ClipByGlobalNorm)
