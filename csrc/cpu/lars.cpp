#include "core/lars.h"

#include "core/entry_point.h"
#include "cpu/trust_ratios.h"
#include "cpu/writable.h"

namespace msf::cpu {
namespace {

void require_in_range(const LarsSettings& s, int64_t tensors) {
  const char* rule = "must be finite and at least 0";
  for (int64_t i = 0; i < tensors; ++i) {
    require(is_amount(value_of(s.lr, i)), "lr", rule);
    require(is_amount(value_of(s.weight_decay, i)), "weight_decay", rule);
  }
  require(is_amount(*s.momentum), "momentum", rule);
  require(is_amount(*s.dampening), "dampening", rule);
  require(is_amount(*s.coefficient), "coefficient", rule);
  require(is_amount(*s.epsilon), "epsilon", rule);
  require(is_divisor(*s.loss_scale), "loss_scale", "must be finite and above 0");
}

template <class Rule>
void run_lars(const LarsProblem& p) {
  require_in_range(p.settings, p.entries.size());
  update_with_trust<LarsNorms, Rule>(p.entries, p.settings);
}

}  // namespace
}  // namespace msf::cpu

void msf::backend::run(const LarsUpdate& p, void*) {
  cpu::require_writable<LarsUpdateRule>({&p.entries});
  cpu::run_lars<LarsUpdateRule>(p);
}

void msf::backend::run(const LarsScale& p, void*) { cpu::run_lars<LarsScaleRule>(p); }

MSF_ENTRY_POINT(LarsUpdate)
MSF_ENTRY_POINT(LarsScale)
