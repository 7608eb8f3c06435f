#include "core/clip.h"
#include "core/entry_point.h"
#include "cuda/multi_tensor.cuh"

void msf::backend::run(const ClipByGlobalNorm& p, void* stream) {
  using namespace cuda;
  const GlobalNorm measuring = p.norm_in_workspace();
  run(measuring, stream);
  for (const auto& batch : Batches<2>(p.x_and_y)) {
    update<ClipRule>(batch, stream, measuring.norm, p.clip_norm);
  }
}

MSF_ENTRY_POINT(ClipByGlobalNorm)
