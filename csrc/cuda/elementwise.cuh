// A grid with one thread for each pack of a run of elements.
#pragma once

#include "cuda/pack.cuh"

namespace msf::cuda {

inline Grid over_packs(int64_t packs, int64_t blocks_y = 1) {
  const int threads = whole_warps(packs, 128);
  return {ceil_div<int64_t>(packs, threads), threads, 0, blocks_y};
}

// The first of this thread's N elements. It may lie past the end.
template <int N>
MSF_DEVICE int64_t own_pack() {
  return (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * N;
}

}  // namespace msf::cuda
