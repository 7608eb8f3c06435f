#include "core/entry_point.h"
#include "core/step.h"
#include "cuda/trust_ratios.cuh"

void msf::backend::run(const AdamStep& p, void* stream) {
  for (const auto& batch : cuda::Batches<AdamRule::kCount>(p.entries)) {
    cuda::update<AdamRule>(batch, stream, p.settings, TrustRatios{});
  }
}

void msf::backend::run(const LambStep& p, void* stream) {
  cuda::update_with_trust<LambNorms, AdamRule>(p.entries, p.settings, p.scratch, stream);
}

void msf::backend::run(const MomentumStep& p, void* stream) {
  for (const auto& batch : cuda::Batches<MomentumRule::kCount>(p.entries)) {
    cuda::update<MomentumRule>(batch, stream, p.settings, TrustRatios{});
  }
}

void msf::backend::run(const LarsStep& p, void* stream) {
  cuda::update_with_trust<LarsStepNorms, MomentumRule>(p.entries, p.settings, p.scratch, stream);
}

MSF_STEP_ENTRY_POINTS(AdamStep)
MSF_STEP_ENTRY_POINTS(LambStep)
MSF_STEP_ENTRY_POINTS(MomentumStep)
MSF_STEP_ENTRY_POINTS(LarsStep)
