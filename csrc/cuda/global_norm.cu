#include "core/entry_point.h"
#include "core/global_norm.h"
#include "cuda/multi_tensor.cuh"

namespace msf::cuda {
namespace {

__global__ void global_norm_kernel(const float* partials, int64_t chunks, float* result) {
  const double norm = norms<1>(partials, chunks)[0];
  if (threadIdx.x == 0) *result = static_cast<float>(norm);
}

}  // namespace
}  // namespace msf::cuda

void msf::backend::run(const GlobalNorm& p, void* stream) {
  using namespace cuda;
  const Batches<1> batches(p.x);
  float* partials = p.scratch.workspace(batches.chunks + 1);
  for (const auto& batch : batches) sum_squares<Unchanged>(batch, partials, stream);
  const Grid one_block{1, kChunkThreads, kBlockSumBytes};
  launch(global_norm_kernel, one_block, stream, partials, batches.chunks, p.norm);
}

MSF_ENTRY_POINT(GlobalNorm)
