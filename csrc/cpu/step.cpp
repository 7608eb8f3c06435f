#include "core/step.h"

#include "core/entry_point.h"
#include "cpu/trust_ratios.h"
#include "cpu/writable.h"

void msf::backend::run(const AdamStep& p, void*) {
  cpu::require_writable<AdamRule>({&p.entries});
  cpu::Chunks(p.entries).update<AdamRule>(p.settings, TrustRatios{});
}

void msf::backend::run(const LambStep& p, void*) {
  cpu::require_writable<AdamRule>({&p.entries});
  cpu::update_with_trust<LambNorms, AdamRule>(p.entries, p.settings);
}

void msf::backend::run(const MomentumStep& p, void*) {
  cpu::require_writable<MomentumRule>({&p.entries});
  cpu::Chunks(p.entries).update<MomentumRule>(p.settings, TrustRatios{});
}

void msf::backend::run(const LarsStep& p, void*) {
  cpu::require_writable<MomentumRule>({&p.entries});
  cpu::update_with_trust<LarsStepNorms, MomentumRule>(p.entries, p.settings);
}

MSF_STEP_ENTRY_POINTS(AdamStep)
MSF_STEP_ENTRY_POINTS(LambStep)
MSF_STEP_ENTRY_POINTS(MomentumStep)
MSF_STEP_ENTRY_POINTS(LarsStep)
