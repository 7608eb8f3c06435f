#include "core/entry_point.h"
#include "core/rms_norm.h"
#include "cuda/row_norm.cuh"

void msf::backend::run(const UncenteredNorm& p, void* stream) { cuda::normalize_rows(p, stream); }
void msf::backend::run(const RmsNormGrad& p, void* stream) { cuda::row_norm_gradients(p, stream); }

MSF_ENTRY_POINT(RmsNorm)
MSF_ENTRY_POINT(ResidualRmsNorm)
MSF_ENTRY_POINT(RmsNormGrad)
MSF_ENTRY_POINT(BareRmsNormGrad)
