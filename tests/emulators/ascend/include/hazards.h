// Finds accesses to one address that nothing puts in order, by vector clocks.
//
// The emulator runs instructions one by one, but the pipes of a real core run apart. An *actor* is
// a pipe of one of a block's three cores. Its clock says how many of each actor's instructions are
// known to have finished, and only flags and barriers advance that.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>

namespace npu {

constexpr int kPipes = 7, kActors = 3 * kPipes;

using Clock = std::array<uint32_t, kActors>;

inline void join(Clock& clock, const Clock& other) {
  for (int i = 0; i < kActors; ++i) clock[i] = std::max(clock[i], other[i]);
}

struct Instruction {
  int block, actor;
  uint32_t number;
  const Clock* knows;
};

class Accesses {
 public:
  static constexpr int kNone = -1, kOtherBlock = -2;

  // Returns the actor of a conflicting access, kOtherBlock, or kNone.
  int record(const Instruction& by, uintptr_t begin, uintptr_t end, bool is_write) {
    if (begin == end) return kNone;
    const auto first = cut(begin), last = cut(end);
    for (auto run = first; run != last; ++run) {
      History& h = run->second;
      if (const int conflict = h.conflict(by, is_write); conflict != kNone) return conflict;
      if (h.first_reading_block == kNone) h.first_reading_block = by.block;
      h.reads[by.actor] = by.number;
    }
    if (is_write) {
      runs_.erase(std::next(first), last);
      first->second = {by.block, by.actor, by.number};
    }
    return kNone;
  }

 private:
  struct History {
    int writing_block = kNone, writer = 0;
    uint32_t write = 0;
    int first_reading_block = kNone;
    Clock reads{};

    // Blocks run one after another here, but nothing orders them on the chip.
    int conflict(const Instruction& by, bool is_write) const {
      if (writing_block != kNone && writing_block != by.block) return kOtherBlock;
      if (write > (*by.knows)[writer]) return writer;
      if (!is_write || first_reading_block == kNone) return kNone;
      if (first_reading_block != by.block) return kOtherBlock;
      for (int actor = 0; actor < kActors; ++actor) {
        const bool is_own_operand = actor == by.actor && reads[actor] == by.number;
        if (reads[actor] > (*by.knows)[actor] && !is_own_operand) return actor;
      }
      return kNone;
    }
  };

  using Runs = std::map<uintptr_t, History>;  // Each holds from its key to the next.

  Runs::iterator cut(uintptr_t at) {
    const auto next = runs_.upper_bound(at), before = std::prev(next);
    return before->first == at ? before : runs_.emplace_hint(next, at, before->second);
  }

  Runs runs_{{0, {}}};
};

}  // namespace npu
