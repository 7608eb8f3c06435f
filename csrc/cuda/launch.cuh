// The one way to start a kernel. It never allocates and never waits.
#pragma once

#include <climits>
#include <stdexcept>
#include <string>

#include "core/tensor.h"
#include "cuda/ptx.cuh"

#define MSF_DEVICE __device__ __forceinline__

namespace msf::cuda {

constexpr int kWarp = 32;
constexpr int64_t kMaxGridY = 65535;

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
  int64_t blocks_y = 1;
};

template <class T>
struct Exactly {
  using type = T;
};

template <class... Params>
void launch(void (*kernel)(Params...), const Grid& grid, void* stream,
            typename Exactly<Params>::type... args) {
  static_assert((((sizeof(Params) + 7) / 8 * 8) + ...) <= 4096, "CUDA 11 passes at most 4 kB");
  if (grid.blocks == 0 || grid.blocks_y == 0) return;
  require(grid.blocks <= INT_MAX, "the call", "is too large for one launch");
  if (grid.shared_bytes > 48 * 1024) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(grid.shared_bytes)));
  }
  void* addresses[] = {&args...};
  check(cudaLaunchKernel(handle_of(kernel), dim3(grid.blocks, grid.blocks_y), dim3(grid.threads),
                         addresses, grid.shared_bytes, static_cast<cudaStream_t>(stream)));
}

template <class T>
MSF_DEVICE T& shared() {
  return *static_cast<T*>(shared_memory());
}

inline int whole_warps(int64_t threads, int most) {
  return static_cast<int>(
      std::clamp<int64_t>(ceil_div<int64_t>(threads, kWarp) * kWarp, kWarp, most));
}

}  // namespace msf::cuda
