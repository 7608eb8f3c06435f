#include "core/rms_norm.h"
#include "core/entry_point.h"
#include "cpu/row_norm.h"

void msf::backend::run(const UncenteredNorm& p, void*) { cpu::normalize_rows(p); }
void msf::backend::run(const RmsNormGrad& p, void*) { cpu::row_norm_gradients(p); }

MSF_ENTRY_POINT(RmsNorm)
MSF_ENTRY_POINT(ResidualRmsNorm)
MSF_ENTRY_POINT(RmsNormGrad)
MSF_ENTRY_POINT(BareRmsNormGrad)
