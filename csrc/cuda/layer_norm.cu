#include "core/entry_point.h"
#include "core/layer_norm.h"
#include "cuda/row_norm.cuh"

void msf::backend::run(const LayerNorm& p, void* stream) { cuda::normalize_rows(p, stream); }
void msf::backend::run(const LayerNormGrad& p, void* stream) {
  cuda::row_norm_gradients(p, stream);
}

MSF_ENTRY_POINT(LayerNorm)
MSF_ENTRY_POINT(ResidualLayerNorm)
MSF_ENTRY_POINT(LayerNormGrad)
MSF_ENTRY_POINT(AffineLayerNormGrad)
