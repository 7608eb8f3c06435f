#include "cuda/reduce.cuh"

#include "core/column_sums.h"

namespace msf::cuda {
namespace {

// A block takes the narrowest strip of columns that wastes no part of a 32-byte sector, so that
// even short rows make many blocks.
constexpr int kStrip = 8;
constexpr int kThreads = 512, kWarps = kThreads / kWarp;
using WarpSums = Floats<2>[kWarps][kStrip];

// A thread takes one column of every 64th part.
__global__ void __launch_bounds__(kThreads)
    add_up_parts_kernel(const float* partials, int64_t parts, int64_t cols, Span first,
                        Span second) {
  const int64_t col = int64_t{blockIdx.x} * kStrip + threadIdx.x % kStrip;
  const auto own_share = [&](const float* matrix) {
    float sum = 0;
#pragma unroll 8
    for (int64_t part = threadIdx.x / kStrip; part < parts; part += kThreads / kStrip) {
      sum += matrix[part * cols + col];
    }
    return sum;
  };
  Floats<2> sums{};
  if (col < cols) sums[0] = own_share(partials);
  if (second && col < cols) sums[1] = own_share(partials + parts * cols);
  for (int other = kWarp / 2; other >= kStrip; other /= 2) {
    unrolled<2>([&](int i) { sums[i] += __shfl_xor_sync(kAllLanes, sums[i], other); });
  }

  auto& of_warp = shared<WarpSums>();
  const int lane = threadIdx.x % kWarp;
  if (lane < kStrip) of_warp[threadIdx.x / kWarp][lane] = sums;
  __syncthreads();
  if (threadIdx.x >= kStrip || col >= cols) return;
  for (int warp = 1; warp < kWarps; ++warp) {
    unrolled<2>([&](int i) { sums[i] += of_warp[warp][lane][i]; });
  }
  store(first, col, Floats<1>{sums[0]});
  if (second) store(second, col, Floats<1>{sums[1]});
}

}  // namespace

// Enough to fill a large GPU, in about 8 MB. It depends on no device, and so neither do the bits.
int64_t column_sum_parts(int64_t rows, int64_t cols) {
  return std::min(rows, std::clamp<int64_t>((1 << 21) / std::max<int64_t>(cols, 1), 128, 2048));
}

void add_up_parts(const float* partials, int64_t parts, int64_t cols, Span first, Span second,
                  void* stream) {
  const Grid grid{ceil_div<int64_t>(cols, kStrip), kThreads, sizeof(WarpSums)};
  launch(add_up_parts_kernel, grid, stream, partials, parts, cols, first, second);
}

}  // namespace msf::cuda

int64_t msf::backend::column_sums_workspace(int64_t rows, int64_t cols) {
  return cuda::column_sum_parts(rows, cols) * cols;
}
