// Stands in for csrc/cuda/ptx.cuh, and for CUDA's 16-bit headers. Shared memory is read and written
// here, in the thread's own code, where the sanitizers see it.
#pragma once

#include <cuda_runtime.h>

#include <type_traits>

#include "tests/emulators/floats.h"

using __half = emulator::Half;
using __nv_bfloat16 = emulator::BFloat16;
struct __half2 {
  __half x, y;
};
struct __nv_bfloat162 {
  __nv_bfloat16 x, y;
};

inline float __half2float(__half x) { return x.value(); }
inline float __bfloat162float(__nv_bfloat16 x) { return x.value(); }
inline __half2 __floats2half2_rn(float a, float b) { return {__half::from(a), __half::from(b)}; }
inline __nv_bfloat162 __floats2bfloat162_rn(float a, float b) {
  return {__nv_bfloat16::from(a), __nv_bfloat16::from(b)};
}

namespace msf::cuda {

using simt::shared_memory;

template <class Kernel>
Kernel* handle_of(Kernel* kernel) {
  return kernel;
}

inline float exp2_approx(float x) { return x < -126 ? 0 : exp2f(x); }
inline float reciprocal_approx(float x) { return 1 / x; }

inline void store_words(void* to, const uint32_t (&words)[4]) {
  simt::expect(!simt::is_shared(to, 16), "a global store to shared memory");
  simt::expect(reinterpret_cast<uintptr_t>(to) % 16 == 0, "a misaligned global address");
  memcpy(to, words, 16);
}

inline void expect_sm80_access(const void* shared, size_t bytes) {
  simt::expect(simt::architecture() >= 80, "an sm_80 instruction on an older card");
  simt::expect(simt::is_shared(shared, bytes), "an address outside shared memory");
  simt::expect(reinterpret_cast<uintptr_t>(shared) % bytes == 0, "a misaligned shared address");
}

// The target holds NaN until the wait.
template <int kBytes>
void copy_async(void* to, const void* from, bool is_present) {
  expect_sm80_access(to, kBytes);
  simt::expect(reinterpret_cast<uintptr_t>(from) % kBytes == 0, "a misaligned global address");
  memset(to, 0xff, kBytes);
  simt::queue_copy({to, is_present ? from : nullptr, kBytes});
}

inline void wait_for_copies() {
  for (simt::Copy c; simt::next_copy(c);) {
    c.from ? memcpy(c.to, c.from, c.bytes) : memset(c.to, 0, c.bytes);
  }
}

template <bool kTransposed>
void load_matrices(uint32_t (&m)[4], const void* row) {
  expect_sm80_access(row, 16);
  simt::MatrixRows operands;
  memcpy(operands.row, row, 16);
  simt::with_warp(kTransposed ? simt::ldmatrix_transposed : simt::ldmatrix, &operands);
  memcpy(m, operands.fragments, sizeof m);
}

template <class T>
void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  simt::Mma operands{{c[0], c[1], c[2], c[3]}, {a[0], a[1], a[2], a[3]}, {b0, b1}};
  const auto in_16_bits = std::is_same_v<T, __half> ? simt::mma_half : simt::mma_bfloat16;
  simt::with_warp(std::is_same_v<T, float> ? simt::mma_tf32 : in_16_bits, &operands);
  memcpy(c, operands.c, sizeof c);
}

}  // namespace msf::cuda
