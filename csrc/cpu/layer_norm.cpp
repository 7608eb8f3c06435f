#include "core/layer_norm.h"
#include "core/entry_point.h"
#include "cpu/row_norm.h"

void msf::backend::run(const LayerNorm& p, void*) { cpu::normalize_rows(p); }
void msf::backend::run(const LayerNormGrad& p, void*) { cpu::row_norm_gradients(p); }

MSF_ENTRY_POINT(LayerNorm)
MSF_ENTRY_POINT(ResidualLayerNorm)
MSF_ENTRY_POINT(LayerNormGrad)
MSF_ENTRY_POINT(AffineLayerNormGrad)
