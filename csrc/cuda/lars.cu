// Three kernels in stream order: squares per chunk, a trust ratio per tensor, the update.
#include "core/backend.h"
#include "cuda/multi_tensor.cuh"

namespace msf::cuda {
namespace {

__global__ void lars_squares_kernel(const Batch<LarsTensor> batch, const LarsSettings settings,
                                    float* squares) {
  const Chunk chunk = batch.own_chunk();
  const LarsTensor t = batch.tensors[chunk.slot];
  const LarsRule rule(settings, chunk.tensor);
  Floats<2> sums{};
  const auto add = [&](auto weight, auto grad) {
    const auto w = weight.get(), g = grad.get();
    unrolled<decltype(weight)::kWidth>([&](int i) {
      const float measured = rule.measured(w[i], g[i]);
      sums[0] += w[i] * w[i];
      sums[1] += measured * measured;
    });
  };
  if (rule.adapt) for_each_pack(chunk, add, t.weight, t.grad);
  sums = block_sum(sums);
  if (threadIdx.x == 0) unrolled<2>([&](int i) { squares[2 * chunk.index + i] = sums[i]; });
}

__global__ void lars_ratio_kernel(const Batch<LarsTensor> batch, const LarsSettings settings,
                                  const float* squares, float* ratios) {
  const int slot = blockIdx.x, start = batch.starts[slot];
  const int64_t tensor = batch.first_tensor + slot;
  const auto sums =
      add_up_chunks<2>(squares + 2 * (batch.first_chunk + start), batch.starts[slot + 1] - start);
  if (threadIdx.x == 0) ratios[tensor] = LarsRule(settings, tensor).trust_ratio(sums[0], sums[1]);
}

template <bool kScaleOnly>
__global__ void lars_update_kernel(const Batch<LarsTensor> batch, const LarsSettings settings,
                                   const float* ratios) {
  const Chunk chunk = batch.own_chunk();
  const LarsTensor t = batch.tensors[chunk.slot];
  const LarsRule rule(settings, chunk.tensor);
  const float ratio = ratios[chunk.tensor];
  const auto update = [&](auto weight, auto grad, auto result) {
    constexpr int kWidth = decltype(weight)::kWidth;
    auto w = weight.get(), g = grad.get();
    if constexpr (kScaleOnly) {
      unrolled<kWidth>([&](int i) { g[i] = rule.scaled(ratio, w[i], g[i]); });
      result.set(g);
    } else {
      auto velocity = result.get();
      unrolled<kWidth>([&](int i) { rule.step(ratio, w[i], g[i], velocity[i]); });
      result.set(velocity);
      weight.set(w);
    }
  };
  for_each_pack(chunk, update, t.weight, t.grad, t.result);
}

}  // namespace
}  // namespace msf::cuda

void msf::backend::run(const Lars& p, void* stream) {
  using namespace cuda;
  const Batches batches(p.tensors);
  float* squares = workspace(p.scratch, 2 * batches.chunks + p.tensors.size());
  float* ratios = squares + 2 * batches.chunks;
  const auto update = p.scale_only ? lars_update_kernel<true> : lars_update_kernel<false>;
  for (const auto& batch : batches) {
    const Grid per_tensor{batch.count, kChunkThreads, kBlockSumBytes};
    launch(lars_squares_kernel, batch.grid(), stream, batch, p.settings, squares);
    launch(lars_ratio_kernel, per_tensor, stream, batch, p.settings, squares, ratios);
    launch(update, batch.grid(), stream, batch, p.settings, ratios);
  }
}

// Clipping needs less.
int64_t msf::backend::norms_workspace(const std::vector<int64_t>& numels) {
  int64_t floats = 1;
  for (int64_t numel : numels) floats += 2 * ceil_div(numel, cuda::kChunkSize) + 1;
  return floats;
}
