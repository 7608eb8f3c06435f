// The two passes of LARS and LAMB: a trust ratio from each tensor's norms, and then a rule.
#pragma once

#include <cmath>

#include "cpu/multi_tensor.h"

namespace msf::cpu {

// In batches, so that the rule finds in the caches what the norms have just read.
template <class Norms, class Rule, int N, class Settings>
void update_with_trust(const Entries<N>& entries, const Settings& settings) {
  const int64_t enough = 4 * kChunkSize * thread_count(), count = entries.size();
  std::vector<float> ratios(count);
  for (int64_t first = 0, end = 0; first < count; first = end) {
    for (int64_t numel = 0; end < count && numel < enough; ++end) numel += entries[end].numel;
    const Chunks<N> chunks(entries, first, end);
    const auto squares = chunks.template sum_squares<Norms>(settings);
    serially([&] {
      for (int64_t tensor = first; tensor < end; ++tensor) {
        const auto [of_weight, of_step] = squares[tensor - first];
        const Norms norms(tensor, settings);
        ratios[tensor] =
            norms.acts() ? norms.trust_ratio(std::sqrt(of_weight), std::sqrt(of_step)) : 1;
      }
    });
    chunks.template update<Rule>(settings, TrustRatios{ratios.data()});
  }
}

}  // namespace msf::cpu
