// The part of CUDA C++ that the kernels use.
#pragma once

#include <math.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "simt.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)

using std::max, std::min;

inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fmul_rn(float a, float b) {
  volatile float unfused = a * b;
  return unfused;
}

inline void __syncthreads() { simt::barrier(); }

template <class T>
T __shfl_sync(unsigned mask, T value, int source) {
  simt::expect(mask == ~0u, "only shuffles of the whole warp are emulated");
  simt::Shuffle operands{0, source};
  memcpy(&operands.value, &value, sizeof value);
  simt::with_warp(simt::shuffle, &operands);
  memcpy(&value, &operands.value, sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip) {
  return __shfl_sync(mask, value, threadIdx.x % simt::kLanes ^ flip);
}

using cudaError_t = const char*;
using cudaStream_t = struct Stream*;
constexpr cudaError_t cudaSuccess = nullptr;
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
struct cudaFuncAttributes {
  int ptxVersion;
};

inline const char* cudaGetErrorString(cudaError_t error) { return error; }

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel*) {
  attributes->ptxVersion = simt::architecture();
  return cudaSuccess;
}

namespace simt {

// The last kernel for which this thread asked for more than the default shared memory.
inline thread_local std::pair<void*, size_t> granted;

template <class... Params, size_t... i>
void call(void (*kernel)(Params...), void** args, std::index_sequence<i...>) {
  kernel(*static_cast<Params*>(args[i])...);
}

}  // namespace simt

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, size_t bytes) {
  simt::granted = {reinterpret_cast<void*>(kernel), bytes};
  return bytes <= simt::shared_limit() ? cudaSuccess : "the card has less shared memory";
}

template <class... Params>
cudaError_t cudaLaunchKernel(void (*kernel)(Params...), dim3 grid, dim3 block, void** args,
                             size_t shared_bytes, cudaStream_t) {
  const bool has_asked = simt::granted.first == reinterpret_cast<void*>(kernel);
  if (shared_bytes > (has_asked ? simt::granted.second : 48 * 1024))
    return "too much shared memory";
  return simt::run_grid(grid, block, shared_bytes,
                        [&] { simt::call(kernel, args, std::index_sequence_for<Params...>{}); });
}
