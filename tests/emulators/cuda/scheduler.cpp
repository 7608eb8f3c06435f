// Runs each warp as far as it can go before the next one starts. That is the most skew that a GPU
// may have, and so a missing barrier shows.
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>

#include "simt.h"
#include "tests/emulators/fiber.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace simt {
namespace {

enum class State { kDone, kAtBarrier, kAtInstruction };

struct Thread : emulator::Fiber {
  using Fiber::Fiber;
  State state = State::kDone;
  Instruction* instruction = nullptr;
  void* operands = nullptr;
  Copy copies[64];
  int copy_count = 0;
};

int card = 80;
int64_t blocks_to_run = INT64_MAX;

// The launch in progress.
std::mutex device;
std::deque<Thread> threads;
Thread* current;
const std::function<void()>* kernel;
const char* error;
char *shared_begin, *shared_end;
int barriers_passed;
// For ThreadSanitizer. Barriers alternate, as one thread may reach the next before another leaves.
char block_start, block_end, barrier_tokens[2];
bool is_watched;

// ThreadSanitizer's time for a barrier grows with the square of the threads, so of a long grid it
// watches the two ends.
bool watches(int64_t block, int64_t blocks) {
  constexpr int kLongGrid = 512, kEnd = 16;
  return blocks <= kLongGrid || block < kEnd || block >= blocks - kEnd;
}

void release([[maybe_unused]] char& token) { IF_TSAN(if (is_watched) __tsan_release(&token)); }
void acquire([[maybe_unused]] char& token) { IF_TSAN(if (is_watched) __tsan_acquire(&token)); }

void stop(State state) {
  current->state = state;
  current->yield();
}

void thread_main() {
  current->began();
  for (;;) {
    acquire(block_start);
    (*kernel)();
    expect(current->copy_count == 0, "a thread ended with copies in flight");
    release(block_end);
    stop(State::kDone);
  }
}

// Up to a barrier or the end.
void run_warp(unsigned first) {
  for (const Thread& lead = threads[first];;) {
    void* operands[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      threadIdx = {first + lane, 0, 0};
      (current = &threads[first + lane])->resume(is_watched);
      operands[lane] = current->operands;
      const bool is_in_step =
          current->state == lead.state &&
          (lead.state != State::kAtInstruction || current->instruction == lead.instruction);
      if (!error && !is_in_step) error = "the lanes of a warp wait for different things";
      if (error) return;
    }
    if (lead.state != State::kAtInstruction) return;
    lead.instruction(operands);
  }
}

void run_block() {
  std::memset(shared_begin, 0xff, shared_end - shared_begin);  // NaN in every float type.
  release(block_start);
  do {
    for (unsigned first = 0; first < blockDim.x && !error; first += kLanes) {
      run_warp(first);
      if (!error && threads[first].state != threads[0].state) error = "a warp missed a barrier";
    }
    ++barriers_passed;
  } while (!error && threads[0].state != State::kDone);
  acquire(block_end);
}

}  // namespace

int architecture() { return card; }

const char* run_grid(dim3 grid, dim3 block, size_t shared_bytes,
                     const std::function<void()>& thread) {
  const int64_t blocks = int64_t{grid.x} * grid.y;
  if (blocks == 0 || grid.x > INT32_MAX || grid.y > 65535 || grid.z != 1) return "an invalid grid";
  if (block.x == 0 || block.x % kLanes || block.x > 1024 || block.y * block.z != 1) {
    return "only blocks of 1 to 32 whole warps are emulated";
  }
  const std::lock_guard lock(device);
  while (threads.size() < block.x) threads.emplace_back(thread_main, threads.size());
  const std::unique_ptr<char[]> memory(new char[shared_bytes]);  // Exact, for AddressSanitizer.
  shared_begin = memory.get(), shared_end = shared_begin + shared_bytes;
  kernel = &thread, error = nullptr, gridDim = grid, blockDim = block;
  // Backwards, since a GPU promises no order and forwards would hide a reliance on one.
  for (int64_t i = blocks - 1; i >= 0 && blocks - i <= blocks_to_run && !error; --i) {
    blockIdx = {unsigned(i % grid.x), unsigned(i / grid.x), 0};
    is_watched = watches(i, blocks);
    run_block();
  }
  if (error) threads.clear();  // They are stuck inside the kernel.
  return error;
}

void expect(bool holds, const char* what) {
  if (holds) return;
  error = what;
  stop(State::kDone);
}

void* shared_memory() { return shared_begin; }

bool is_shared(const void* address, size_t bytes) {
  return address >= shared_begin && static_cast<const char*>(address) + bytes <= shared_end;
}

void barrier() {
  char& token = barrier_tokens[barriers_passed % 2];
  release(token);
  stop(State::kAtBarrier);
  acquire(token);
}

void with_warp(Instruction* instruction, void* operands) {
  current->instruction = instruction;
  current->operands = operands;
  stop(State::kAtInstruction);
}

void queue_copy(Copy copy) {
  expect(current->copy_count < 64, "more copies in flight than are emulated");
  current->copies[current->copy_count++] = copy;
}

bool next_copy(Copy& copy) {
  if (current->copy_count == 0) return false;
  copy = current->copies[--current->copy_count];
  return true;
}

// Chooses the card, and how many blocks of each grid run, counting from its last.
extern "C" __attribute__((visibility("default"))) void Emulate(int architecture, int64_t blocks) {
  card = architecture, blocks_to_run = blocks;
}

}  // namespace simt
