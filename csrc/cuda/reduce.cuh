// Sums in a fixed order. Blocks never communicate: they leave partial sums for a second kernel.
#pragma once

#include "cuda/pack.cuh"

namespace msf::cuda {

constexpr unsigned kAllLanes = 0xffffffff;

// Over each run of kLanes lanes. All of them get the same bits.
template <int kLanes, class T>
MSF_DEVICE T lane_sum(T x) {
#pragma unroll
  for (int other = kLanes / 2; other > 0; other /= 2) x += __shfl_xor_sync(kAllLanes, x, other);
  return x;
}

constexpr size_t kBlockSumBytes = kWarp * 16;  // Of shared memory.

// Every thread of the block must call it, and gets the sums.
template <class T, int N>
MSF_DEVICE Pack<T, N> block_sum(Pack<T, N> x) {
  static_assert(kWarp * sizeof x <= kBlockSumBytes);
  unrolled<N>([&](int i) { x[i] = lane_sum<kWarp>(x[i]); });
  if (blockDim.x == kWarp) return x;

  auto& of_warp = shared<Pack<T, N>[kWarp]>();
  const unsigned lane = threadIdx.x % kWarp;
  __syncthreads();  // The previous call has been read.
  if (lane == 0) of_warp[threadIdx.x / kWarp] = x;
  __syncthreads();
  x = lane < blockDim.x / kWarp ? of_warp[lane] : Pack<T, N>{};
  unrolled<N>([&](int i) { x[i] = lane_sum<kWarp>(x[i]); });
  return x;
}

// Sums over the rows of a matrix are taken in this many parts, each of which leaves a row of
// floats.
int64_t column_sum_parts(int64_t rows, int64_t cols);

void add_up_parts(const float* partials, int64_t parts, int64_t cols, Span sums, void* stream);

}  // namespace msf::cuda
