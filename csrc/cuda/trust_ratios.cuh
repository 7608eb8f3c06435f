// LARS and LAMB are three kernels in stream order: squares per chunk, a trust ratio per tensor, and
// then a rule.
#pragma once

#include "cuda/multi_tensor.cuh"

namespace msf::cuda {

template <class Norms, int N, class Settings>
__global__ void ratio_kernel(const Batch<N> batch, const Settings settings, const float* partials,
                             float* ratios) {
  const int slot = blockIdx.x, start = batch.starts[slot];
  const int64_t tensor = batch.first_tensor + slot;
  const auto found =
      norms<2>(partials + 2 * (batch.first_chunk + start), batch.starts[slot + 1] - start);
  if (threadIdx.x > 0) return;
  const Norms rule(tensor, settings);
  ratios[tensor] = rule.acts() ? rule.trust_ratio(found[0], found[1]) : 1;
}

template <class Norms, class Rule, int N, class Settings>
void update_with_trust(const Entries<N>& entries, const Settings& settings, const Tensor& scratch,
                       void* stream) {
  const Batches<N> batches(entries);
  float* partials = scratch.workspace(2 * batches.chunks + entries.size());
  float* ratios = partials + 2 * batches.chunks;
  for (const auto& batch : batches) {
    const Grid per_tensor{batch.count, kChunkThreads, kBlockSumBytes};
    sum_squares<Norms>(batch, partials, stream, settings);
    launch(ratio_kernel<Norms, N, Settings>, per_tensor, stream, batch, settings, partials, ratios);
    update<Rule>(batch, stream, settings, TrustRatios{ratios});
  }
}

}  // namespace msf::cuda
