#include "cuda/reduce.cuh"

#include "core/column_sums.h"

namespace msf::cuda {
namespace {

constexpr int kWarps = 16;

// A lane takes a column, and a warp every 16th part.
__global__ void add_up_parts_kernel(const float* partials, int64_t parts, int64_t cols, Span sums) {
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int64_t col = int64_t{blockIdx.x} * kWarp + lane;
  float sum = 0;
  if (col < cols) {
    for (int64_t part = warp; part < parts; part += kWarps) sum += partials[part * cols + col];
  }
  auto& of_warp = shared<float[kWarps][kWarp]>();
  of_warp[warp][lane] = sum;
  __syncthreads();
  if (warp > 0 || col >= cols) return;
  for (int other = 1; other < kWarps; ++other) sum += of_warp[other][lane];
  store(sums, col, Floats<1>{sum});
}

}  // namespace

// Enough to fill a large GPU, in about 8 MB. It depends on no device, and so neither do the bits.
int64_t column_sum_parts(int64_t rows, int64_t cols) {
  return std::min(rows, std::clamp<int64_t>((1 << 21) / std::max<int64_t>(cols, 1), 128, 2048));
}

void add_up_parts(const float* partials, int64_t parts, int64_t cols, Span sums, void* stream) {
  const Grid grid{ceil_div<int64_t>(cols, kWarp), kWarps * kWarp, sizeof(float[kWarps][kWarp])};
  launch(add_up_parts_kernel, grid, stream, partials, parts, cols, sums);
}

}  // namespace msf::cuda

int64_t msf::backend::column_sums_workspace(int64_t rows, int64_t cols) {
  return cuda::column_sum_parts(rows, cols) * cols;
}
