#include "core/lars.h"

#include <cmath>

#include "core/entry_point.h"
#include "cpu/multi_tensor.h"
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

// In batches, so that the rule finds in the caches what the norms have just read.
template <class Rule>
void run_lars(const LarsProblem& p) {
  const int64_t enough = 4 * kChunkSize * thread_count(), count = p.entries.size();
  require_in_range(p.settings, count);
  std::vector<float> ratios(count);
  for (int64_t first = 0, end = 0; first < count; first = end) {
    for (int64_t numel = 0; end < count && numel < enough; ++end) numel += p.entries[end].numel;
    const Chunks<3> chunks(p.entries, first, end);
    const auto squares = chunks.sum_squares<LarsNorms>(p.settings);
    serially([&] {
      for (int64_t tensor = first; tensor < end; ++tensor) {
        const auto [of_weight, of_grad] = squares[tensor - first];
        ratios[tensor] =
            Lars(tensor, p.settings).trust_ratio(std::sqrt(of_weight), std::sqrt(of_grad));
      }
    });
    chunks.update<Rule>(p.settings, ratios);
  }
}

}  // namespace
}  // namespace msf::cpu

void msf::backend::run(const LarsUpdate& p, void*) {
  cpu::require_writable<LarsStepRule>({&p.entries});
  cpu::run_lars<LarsStepRule>(p);
}

void msf::backend::run(const LarsScale& p, void*) { cpu::run_lars<LarsScaleRule>(p); }

MSF_ENTRY_POINT(LarsUpdate)
MSF_ENTRY_POINT(LarsScale)
