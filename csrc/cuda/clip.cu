#include "core/clip.h"
#include "core/entry_point.h"
#include "cuda/multi_tensor.cuh"

void msf::backend::run(const ClipByNorm& p, void* stream) {
  using namespace cuda;
  for (const auto& batch : Batches<2>(p.x_and_y)) {
    update<ClipRule>(batch, stream, p.norm, p.clip_norm);
  }
}

void msf::backend::run(const ClipByGlobalNorm& p, void* stream) {
  const GlobalNorm measuring = p.norm_in_workspace();
  run(measuring, stream);
  run(ClipByNorm(p, measuring.norm), stream);
}

MSF_ENTRY_POINT(ClipByGlobalNorm)
MSF_ENTRY_POINT(ClipByNorm)
