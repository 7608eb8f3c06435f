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

// Every thread of the block must call it, and gets the sums. They pass through `of_warp`, in shared
// memory, which may be written again after the block's next barrier. So two of those, used in turn,
// make each sum cost one barrier.
template <class T, int N>
MSF_DEVICE Pack<T, N> block_sum(Pack<T, N> x, Pack<T, N> (&of_warp)[kWarp]) {
  unrolled<N>([&](int i) { x[i] = lane_sum<kWarp>(x[i]); });
  if (blockDim.x == kWarp) return x;

  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = x;
  __syncthreads();
  x = of_warp[0];
#pragma unroll 1
  for (unsigned warp = 1; warp < blockDim.x / kWarp; ++warp) {
    const Pack<T, N> other = of_warp[warp];
    unrolled<N>([&](int i) { x[i] += other[i]; });
  }
  return x;
}

constexpr size_t kBlockSumBytes = kWarp * 16;  // Of shared memory.

// The same through the start of shared memory, at the cost of a second barrier.
template <class T, int N>
MSF_DEVICE Pack<T, N> block_sum(Pack<T, N> x) {
  static_assert(kWarp * sizeof x <= kBlockSumBytes);
  __syncthreads();  // The previous call has been read.
  return block_sum(x, shared<Pack<T, N>[kWarp]>());
}

// Sums over the rows of a matrix are taken in this many parts, each of which leaves a row of
// floats.
int64_t column_sum_parts(int64_t rows, int64_t cols);

// Two sums in one launch. The parts of `second` follow those of `first`, unless it is absent.
void add_up_parts(const float* partials, int64_t parts, int64_t cols, Span first, Span second,
                  void* stream);

inline void add_up_parts(const float* partials, int64_t parts, int64_t cols, Span sums,
                         void* stream) {
  add_up_parts(partials, parts, cols, sums, Span{}, stream);
}

}  // namespace msf::cuda
