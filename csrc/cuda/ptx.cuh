// All that is not plain CUDA C++. The emulator in tests/emulators/cuda replaces this one header.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

// An older target compiles the kernels that use these instructions, but never launches them.
#if __CUDA_ARCH__ >= 800
#define MSF_SM80_ASM(...) asm volatile(__VA_ARGS__)
#else
#define MSF_SM80_ASM(...) __trap()
#endif

namespace msf::cuda {

template <class Kernel>
const void* handle_of(Kernel* kernel) {
  return reinterpret_cast<const void*>(kernel);
}

__device__ __forceinline__ void* shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return dynamic_shared;
}

// Within 2 ulp. Denormal results become 0.
__device__ __forceinline__ float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 1 ulp.
__device__ __forceinline__ float reciprocal_approx(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// 16 aligned bytes of global memory. nvcc takes a plain store apart, into one for each element, if
// it can share some of those with another branch.
__device__ __forceinline__ void store_words(void* to, const uint32_t (&words)[4]) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts to copy 16 or 4 aligned bytes to shared memory, or zeros in their place.
// For zeros nothing is read, so `from` may lie outside its tensor.
template <int kBytes>
__device__ __forceinline__ void copy_async(void* to, const void* from, bool is_present) {
  [[maybe_unused]] const int bytes = is_present ? kBytes : 0;
  if constexpr (kBytes == 16) {  // Only this size can bypass L1.
    MSF_SM80_ASM("cp.async.cg.shared.global [%0], [%1], 16, %2;" : : "r"(shared_address(to)),
                 "l"(from), "r"(bytes) : "memory");
  } else {
    static_assert(kBytes == 4);
    MSF_SM80_ASM("cp.async.ca.shared.global [%0], [%1], 4, %2;" : : "r"(shared_address(to)),
                 "l"(from), "r"(bytes) : "memory");
  }
}

// Waits for this thread's copies. Other threads see them after a barrier.
__device__ __forceinline__ void wait_for_copies() {
  MSF_SM80_ASM("cp.async.wait_all;" : : : "memory");
}

// Four 8x8 matrices of 16-bit values. Lanes 8i to 8i + 7 point at the rows of matrix i, and lane
// 4g + t gets elements (g, 2t) and (g, 2t + 1) of each, or of its transpose.
template <bool kTransposed>
__device__ __forceinline__ void load_matrices(uint32_t (&m)[4], const void* row) {
  if constexpr (kTransposed) {
    MSF_SM80_ASM(
        "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(m[0]),
        "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(row)) : "memory");
  } else {
    MSF_SM80_ASM("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(m[0]),
                 "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(row)) : "memory");
  }
}

#define MSF_MMA(shape, type)                                                                    \
  MSF_SM80_ASM(                                                                                 \
      "mma.sync.aligned." shape ".row.col.f32." type "." type                                   \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : "+f"(c[0]),      \
      "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), \
      "r"(b1))

// c (16x8, float32) += a (16 x k) * b (k x 8), each spread over the warp. k is 16 for a 16-bit T.
// For float it is 8, and the factors are read as TF32: without their last 13 bits.
template <class T>
__device__ __forceinline__ void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                    uint32_t b1) {
  if constexpr (std::is_same_v<T, float>) {
    MSF_MMA("m16n8k8", "tf32");
  } else if constexpr (std::is_same_v<T, __half>) {
    MSF_MMA("m16n8k16", "f16");
  } else {
    MSF_MMA("m16n8k16", "bf16");
  }
}

}  // namespace msf::cuda
