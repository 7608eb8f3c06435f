// Three kernels in stream order: squares per chunk, a trust ratio per tensor, the rule.
#include "core/entry_point.h"
#include "core/lars.h"
#include "cuda/multi_tensor.cuh"

namespace msf::cuda {
namespace {

__global__ void lars_ratio_kernel(const Batch<3> batch, const LarsSettings settings,
                                  const float* partials, float* ratios) {
  const int slot = blockIdx.x, start = batch.starts[slot];
  const int64_t tensor = batch.first_tensor + slot;
  const auto found =
      norms<2>(partials + 2 * (batch.first_chunk + start), batch.starts[slot + 1] - start);
  const auto& [weight_norm, grad_norm] = found.values;
  if (threadIdx.x == 0) ratios[tensor] = Lars(tensor, settings).trust_ratio(weight_norm, grad_norm);
}

template <class Rule>
void run_lars(const LarsProblem& p, void* stream) {
  const Batches<3> batches(p.entries);
  float* partials = p.scratch.workspace(2 * batches.chunks + p.entries.size());
  float* ratios = partials + 2 * batches.chunks;
  for (const auto& batch : batches) {
    const Grid per_tensor{batch.count, kChunkThreads, kBlockSumBytes};
    sum_squares<LarsNorms>(batch, partials, stream, p.settings);
    launch(lars_ratio_kernel, per_tensor, stream, batch, p.settings, partials, ratios);
    update<Rule>(batch, stream, p.settings, ratios);
  }
}

}  // namespace
}  // namespace msf::cuda

void msf::backend::run(const LarsUpdate& p, void* stream) {
  cuda::run_lars<LarsStepRule>(p, stream);
}

void msf::backend::run(const LarsScale& p, void* stream) {
  cuda::run_lars<LarsScaleRule>(p, stream);
}

MSF_ENTRY_POINT(LarsUpdate)
MSF_ENTRY_POINT(LarsScale)
