// Runs blocks one after another. A block's cores are fibers, which give way at a cross-core wait.
#include "machine.h"

#include <bitset>
#include <cstring>
#include <deque>
#include <mutex>
#include <set>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "ascend/tiling.h"
#include "hazards.h"
#include "tests/emulators/fiber.h"

namespace npu {
namespace {

// The top 8 kB of the unified buffer belong to the library.
constexpr size_t kCapacity[] = {184 << 10, 512 << 10, 64 << 10, 64 << 10, 128 << 10};
constexpr size_t kAlignment[] = {32, 32, 512, 512, 1024};
constexpr int kCube = 2;  // A block's cores 0 and 1 are its vector cores.

struct Core {
  bool is_done = false;
  Clock clocks[kPipes] = {};
  uint32_t issued[kPipes] = {};
  std::map<std::array<int, 3>, Clock> flags;
  std::bitset<8> reserved[kPipes][kPipes];
  std::deque<Clock> signals[3][16];  // By sender and id.
  size_t used[kGM] = {};
  int buffer_count = 0, held_buffers = 0;
  Accesses accesses;
  std::set<uintptr_t> fresh_lines;
  void* pipe = nullptr;
  Tally tally{};
};

int cube_core_count = 24;
int64_t blocks_to_run = INT64_MAX;
Tallies tallies;

// The launch in progress.
std::mutex device;
std::deque<emulator::Fiber> fibers;
alignas(1024) char memories[3][kGM][512 << 10];
std::vector<Core> cores;
Accesses global_accesses;
const std::function<void()>* kernel;
std::string error;
int block, running;
int64_t progress;
bool is_declared, is_mixed;
Instruction instruction;

Core& core() { return cores[running]; }
int actor(pipe_t pipe) { return running * kPipes + pipe; }

// A pipe gets its instructions from the scalar unit, and so after all that the unit has waited for.
Clock& reach(pipe_t pipe) {
  Clock waited_for = core().clocks[PIPE_S];
  waited_for[actor(PIPE_S)] = 0;
  join(core().clocks[pipe], waited_for);
  return core().clocks[pipe];
}

Clock after_all_of(pipe_t pipe) {
  Clock clock = reach(pipe);
  clock[actor(pipe)] = core().issued[pipe];
  return clock;
}

char* touch(const View& view, size_t offset, size_t bytes, bool is_write) {
  char* at = view.at + offset;
  expect(view.memory == kGM || at + bytes <= view.end, "an access leaves its buffer");
  if (view.memory == kGM) core().tally.global_bytes += bytes;
  Instruction by = instruction;
  if (!is_write && by.actor == actor(PIPE_S))
    by.number = 0;  // It ends before anything else starts.
  const uintptr_t begin = reinterpret_cast<uintptr_t>(at);
  Accesses& accesses = view.memory == kGM ? global_accesses : core().accesses;
  const int other = accesses.record(by, begin, begin + bytes, is_write);
  if (other == Accesses::kNone) return at;
  if (other == Accesses::kOtherBlock || other / kPipes != running) fail("a race between cores");
  const std::string pipes =
      std::string(kPipeNames[other % kPipes]) + " then " + kPipeNames[by.actor % kPipes];
  fail(("a hazard between pipes: " + pipes).c_str());
  return at;
}

void core_main() {
  fibers[running].began();
  for (;;) {
    (*kernel)();
    expect(is_declared, "the kernel does not declare its core type");
    expect(core().held_buffers == 0, "a queue's buffer is never freed");
    expect(core().flags.empty(), "a flag is set and never awaited");
    core().is_done = true;
    ++progress;
    fibers[running].yield();
  }
}

// The first vector core starts, and its declaration says whether the others exist.
void run_block() {
  cores.assign(3, {});
  is_declared = is_mixed = false;
  for (bool is_done = false; !is_done && error.empty();) {
    const int64_t before = progress;
    is_done = true;
    for (running = 0; running < (is_mixed ? 3 : 1) && error.empty(); ++running) {
      if (!core().is_done) fibers[running].resume();
      is_done &= core().is_done;
    }
    if (error.empty() && progress == before) error = "the cores wait for each other forever";
  }
  for (const Core& each : cores) {
    for (const auto& from_sender : each.signals) {
      for (const auto& queue : from_sender) {
        if (error.empty() && !queue.empty()) error = "a cross-core flag is never awaited";
      }
    }
  }
}

// Returns the cycles of the block's busiest pipe.
int64_t add_up_block() {
  int64_t busiest = 0;
  for (int i = 0; i < 3; ++i) {
    const Tally& part = cores[i].tally;
    Tally& total = tallies.cores[block][i];
    for (int pipe = 0; pipe < kPipes; ++pipe) {
      total.cycles[pipe] += part.cycles[pipe];
      busiest = std::max(busiest, part.cycles[pipe]);
    }
    total.vector_instructions += part.vector_instructions;
    total.scalar_stalls += part.scalar_stalls;
    total.global_bytes += part.global_bytes;
  }
  return busiest;
}

}  // namespace

void launch(int64_t blocks, const std::function<void()>& body) {
  const std::lock_guard lock(device);
  while (fibers.size() < 3) fibers.emplace_back(core_main, fibers.size());
  kernel = &body, global_accesses = {}, error = blocks < 1 ? "a launch without blocks" : "";
  static bool is_backwards = false;  // The chip promises no order.
  is_backwards = !is_backwards || blocks_to_run < blocks;
  int64_t busiest = 0;
  for (int64_t i = 0; i < std::min(blocks, blocks_to_run) && error.empty(); ++i) {
    block = is_backwards ? blocks - 1 - i : i;
    run_block();
    if (blocks > (is_mixed ? 1 : 2) * cube_core_count) error = "more blocks than cores";
    if (error.empty()) busiest = std::max(busiest, add_up_block());
  }
  tallies.least_cycles += busiest;
  if (error.empty()) return;
  fibers.clear();  // One is stuck inside the kernel.
  throw std::runtime_error(error);
}

void fail(const char* rule) {
  error = rule;
  fibers[running].yield();
}

void declare(KernelMetaType type) {
  is_declared = true, is_mixed = type == KERNEL_TYPE_MIX_AIC_1_2;
}
bool is_cube() { return running == kCube; }
int64_t block_index() { return is_mixed && !is_cube() ? 2 * block + running : block; }
int64_t sub_block_index() { return is_cube() ? 0 : running; }

View allocate(Memory memory, size_t bytes) {
  expect((memory == kUB) != is_cube(), "this kind of core has no such memory");
  expect(++core().buffer_count <= 64, "more than 64 buffers");
  char* at = memories[running][memory] + core().used[memory];
  bytes = (bytes + 31) / 32 * 32;
  expect(core().used[memory] % kAlignment[memory] == 0, "a misaligned buffer");
  expect((core().used[memory] += bytes) <= kCapacity[memory], "the buffers exceed their memory");
  std::memset(at, 0xff, bytes);
  return {memory, at, at + bytes};
}

void issue(pipe_t pipe, int64_t cycles) {
  const bool is_of_cube = pipe == PIPE_M || pipe == PIPE_MTE1 || pipe == PIPE_FIX;
  expect(is_cube() ? pipe != PIPE_V : !is_of_cube, "this kind of core has no such pipe");
  if (pipe == PIPE_S) barrier(pipe);  // It runs in order.
  core().tally.cycles[pipe] += cycles;
  core().tally.vector_instructions += pipe == PIPE_V;
  instruction = {block, actor(pipe), ++core().issued[pipe], &reach(pipe)};
}

char* read(const View& view, size_t offset, size_t bytes) {
  return touch(view, offset, bytes, false);
}
char* write(const View& view, size_t offset, size_t bytes) {
  return touch(view, offset, bytes, true);
}

void barrier(pipe_t pipe) {
  if (pipe != PIPE_ALL) return void(core().clocks[pipe] = after_all_of(pipe));
  ++core().tally.scalar_stalls;
  Clock all{};
  for (int each = 0; each < kPipes; ++each) join(all, after_all_of(pipe_t(each)));
  for (Clock& clock : core().clocks) clock = all;
}

void set_flag(pipe_t from, pipe_t to, int id) {
  expect(id >= 0 && id < 8, "an event id is out of range");
  expect(core().flags.insert({{from, to, id}, after_all_of(from)}).second, "a flag is set twice");
}

void wait_flag(pipe_t from, pipe_t to, int id) {
  const auto flag = core().flags.find({from, to, id});
  expect(flag != core().flags.end(), "a wait for a flag that is not set");
  join(core().clocks[to], flag->second);
  core().flags.erase(flag);
  core().tally.scalar_stalls += to == PIPE_S;
}

int free_event(pipe_t from, pipe_t to, bool reserve) {
  auto& reserved = core().reserved[from][to];
  expect(!reserved.all(), "no event id is left");
  int id = 0;
  while (reserved[id]) ++id;
  reserved[id] = reserve;
  return id;
}

void release_event(pipe_t from, pipe_t to, int id) { core().reserved[from][to][id] = false; }

void set_cross_core_flag(pipe_t pipe, int id) {
  expect(is_mixed, "a cross-core flag outside a mixed kernel");
  expect(id >= 0 && id <= 10, "a cross-core id is out of range, or SyncAll's");
  for (int other = 0; other < 3; ++other) {
    if ((other == kCube) == is_cube()) continue;
    auto& queue = cores[other].signals[running][id];
    expect(queue.empty(), "a cross-core flag is set twice");
    queue.push_back(after_all_of(pipe));
  }
  ++progress;
}

void wait_cross_core_flag(int id) {
  for (int other = 0; other < 3; ++other) {
    if ((other == kCube) == is_cube()) continue;
    auto& queue = core().signals[other][id];
    while (queue.empty()) fibers[running].yield();
    join(core().clocks[PIPE_S], queue.front());
    queue.pop_front();
    ++progress;
  }
}

void invalidate_line(const void* address) {
  core().fresh_lines.insert(reinterpret_cast<uintptr_t>(address) / 64);
}
bool is_fresh(const void* address) {
  return core().fresh_lines.count(reinterpret_cast<uintptr_t>(address) / 64);
}

void hold_buffers(int change) { core().held_buffers += change; }
void*& current_pipe() { return core().pipe; }

// Chooses the chip, and how many blocks of each launch run, counting from its last.
extern "C" __attribute__((visibility("default"))) void Emulate(int cube_cores, int64_t blocks) {
  cube_core_count = cube_cores, blocks_to_run = blocks;
}

extern "C" __attribute__((visibility("default"))) void TakeTallies(Tallies* taken) {
  const std::lock_guard lock(device);
  *taken = std::exchange(tallies, {});
}

}  // namespace npu

int msf::ascend::cube_cores() { return npu::cube_core_count; }
