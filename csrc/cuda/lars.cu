#include "core/entry_point.h"
#include "core/lars.h"
#include "cuda/trust_ratios.cuh"

void msf::backend::run(const LarsUpdate& p, void* stream) {
  cuda::update_with_trust<LarsNorms, LarsUpdateRule>(p.entries, p.settings, p.scratch, stream);
}

void msf::backend::run(const LarsScale& p, void* stream) {
  cuda::update_with_trust<LarsNorms, LarsScaleRule>(p.entries, p.settings, p.scratch, stream);
}

MSF_ENTRY_POINT(LarsUpdate)
MSF_ENTRY_POINT(LarsScale)
