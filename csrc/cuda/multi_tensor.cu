#include "cuda/multi_tensor.cuh"

int64_t msf::backend::norms_workspace(const std::vector<int64_t>& numels) {
  int64_t floats = 1;
  for (int64_t numel : numels) floats += 2 * ceil_div(numel, cuda::kChunkSize) + 1;
  return floats;
}
