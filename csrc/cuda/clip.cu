#include "core/backend.h"
#include "cuda/multi_tensor.cuh"

namespace msf::cuda {
namespace {

__global__ void clip_squares_kernel(const Batch<ClipTensor> batch, float* squares) {
  const Chunk chunk = batch.own_chunk();
  Floats<1> sum{};
  const auto add = [&](auto input) {
    const auto x = input.get();
    unrolled<decltype(input)::kWidth>([&](int i) { sum[0] += x[i] * x[i]; });
  };
  for_each_pack(chunk, add, batch.tensors[chunk.slot].x);
  sum = block_sum(sum);
  if (threadIdx.x == 0) squares[chunk.index] = sum[0];
}

__global__ void clip_factor_kernel(const float* squares, int64_t chunks, const float* clip_norm,
                                   float* factor) {
  const double total = add_up_chunks<1>(squares, chunks)[0];
  if (threadIdx.x == 0) *factor = clip_factor(total, *clip_norm);
}

__global__ void clip_scale_kernel(const Batch<ClipTensor> batch, const float* given_factor) {
  const Chunk chunk = batch.own_chunk();
  const ClipTensor t = batch.tensors[chunk.slot];
  const float factor = *given_factor;
  const auto scale = [&](auto input, auto output) {
    auto x = input.get();
    unrolled<decltype(input)::kWidth>([&](int i) { x[i] *= factor; });
    output.set(x);
  };
  for_each_pack(chunk, scale, t.x, t.y);
}

}  // namespace
}  // namespace msf::cuda

void msf::backend::run(const ClipByGlobalNorm& p, void* stream) {
  using namespace cuda;
  const Batches batches(p.tensors);
  float *squares = workspace(p.scratch, batches.chunks + 1), *factor = squares + batches.chunks;
  for (const auto& batch : batches)
    launch(clip_squares_kernel, batch.grid(), stream, batch, squares);
  const Grid one_block{1, kChunkThreads, kBlockSumBytes};
  launch(clip_factor_kernel, one_block, stream, squares, batches.chunks, p.clip_norm, factor);
  for (const auto& batch : batches) launch(clip_scale_kernel, batch.grid(), stream, batch, factor);
}
