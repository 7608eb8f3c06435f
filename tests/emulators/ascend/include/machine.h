// An Atlas A2 core: its memories, its pipes and its flags. The API in the other headers is made of
// these calls.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "costs.h"

enum pipe_t { PIPE_S, PIPE_V, PIPE_M, PIPE_MTE1, PIPE_MTE2, PIPE_MTE3, PIPE_FIX, PIPE_ALL };
enum KernelMetaType { KERNEL_TYPE_AIV_ONLY, KERNEL_TYPE_MIX_AIC_1_2 };

namespace npu {

constexpr const char* kPipeNames[] = {"S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX"};

enum Memory { kUB, kL1, kL0A, kL0B, kL0C, kGM };

// From an address to the end of its buffer. Global memory has no known end.
struct View {
  Memory memory = kGM;
  char* at = nullptr;
  char* end = nullptr;
};

// What a core has been given to do, by the model of costs.h.
struct Tally {
  int64_t cycles[PIPE_ALL];
  int64_t vector_instructions;
  int64_t scalar_stalls;  // Waits of the scalar unit for another pipe of its core.
  int64_t global_bytes;   // Read and written.
};

// Of the launches since the last call of TakeTallies.
struct Tallies {
  int64_t least_cycles;  // The sum of each launch's busiest pipe.
  Tally cores[48][3];    // By block: two vector cores, then the cube core.
};
extern "C" void TakeTallies(Tallies* taken);

// Throws std::runtime_error at the first broken rule.
void launch(int64_t blocks, const std::function<void()>& kernel);

// The rest is for kernels.

void fail(const char* rule);
inline void expect(bool holds, const char* rule) {
  if (!holds) fail(rule);
}

void declare(KernelMetaType type);
bool is_cube();
int64_t block_index();
int64_t sub_block_index();

// Fresh memory, full of NaN.
View allocate(Memory memory, size_t bytes);

// Starts an instruction that keeps its pipe busy for `cycles`. Its accesses follow, reads first,
// and are checked against earlier ones.
void issue(pipe_t pipe, int64_t cycles);
char* read(const View& view, size_t offset, size_t bytes);
char* write(const View& view, size_t offset, size_t bytes);

void barrier(pipe_t pipe);
void set_flag(pipe_t from, pipe_t to, int id);
void wait_flag(pipe_t from, pipe_t to, int id);
int free_event(pipe_t from, pipe_t to, bool reserve);
void release_event(pipe_t from, pipe_t to, int id);
void set_cross_core_flag(pipe_t pipe, int id);
void wait_cross_core_flag(int id);

// The scalar unit's cache of global memory, in lines of 64 bytes.
void invalidate_line(const void* address);
bool is_fresh(const void* address);

// Counts queue buffers that are in use, which must be none at the end.
void hold_buffers(int change);
void*& current_pipe();

}  // namespace npu
