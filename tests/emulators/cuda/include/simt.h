// Runs CUDA kernels on the CPU, one block after another. Each thread is a fiber, which runs until
// it meets a barrier or an instruction that needs its whole warp.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace simt {

constexpr int kLanes = 32;

// The card: 75 or 80. Each has the least shared memory of the cards that take its kernels.
int architecture();
inline size_t shared_limit() { return (architecture() >= 80 ? 99 : 64) * 1024; }

// Returns what went wrong, or null.
const char* run_grid(dim3 grid, dim3 block, size_t shared_bytes,
                     const std::function<void()>& thread);

// The rest is for threads.

// Unless it holds, ends the launch with this error.
void expect(bool holds, const char* error);

void* shared_memory();
bool is_shared(const void* address, size_t bytes);
void barrier();

// Waits for the whole warp, after which `instruction` has run once on each lane's operands.
using Instruction = void(void* const (&operands)[kLanes]);
void with_warp(Instruction* instruction, void* operands);

// This thread's asynchronous copies that have not landed.
struct Copy {
  void* to;
  const void* from;  // Null for zeros.
  int bytes;
};
void queue_copy(Copy copy);
bool next_copy(Copy& copy);

struct Shuffle {
  uint64_t value;
  int source;
};
struct MatrixRows {
  uint16_t row[8];
  uint32_t fragments[4];
};
struct Mma {
  float c[4];
  uint32_t a[4], b[2];
};
Instruction shuffle, ldmatrix, ldmatrix_transposed, mma_half, mma_bfloat16, mma_tf32;

}  // namespace simt
