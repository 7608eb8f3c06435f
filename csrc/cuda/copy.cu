#include "core/copy.h"
#include "core/entry_point.h"
#include "cuda/multi_tensor.cuh"

namespace msf::cuda {
namespace {

__global__ void copy_integers_kernel(const Batch<2> batch, const float* condition) {
  if (*condition == 0) return;
  const Chunk<2> chunk = batch.own_chunk();
  const auto& [target, source] = chunk.spans;
  const int bytes = chunk.numel * size_of(target.dtype);
  for (int i = threadIdx.x; i < bytes; i += kChunkThreads) {
    target.as<char>()[i] = source.as<char>()[i];
  }
}

}  // namespace
}  // namespace msf::cuda

void msf::backend::run(const Copy& p, void* stream) {
  using namespace cuda;
  for (const auto& batch : Batches<2>(p.pairs.floats)) update<CopyRule>(batch, stream, p.condition);
  for (const auto& batch : Batches<2>(p.pairs.integers)) {
    launch(copy_integers_kernel, batch.grid(), stream, batch, p.condition);
  }
}

MSF_ENTRY_POINT(Copy)
