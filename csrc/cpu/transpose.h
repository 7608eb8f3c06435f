// Transposes a square of vectors in registers.
#pragma once

#include "cpu/simd.h"

namespace msf::cpu {

// Each instruction set shuffles cheaply within groups of four lanes, or whole groups.
template <int Half>
struct InterleaveWithinGroups {
  static constexpr int lane(int i) { return i / 4 * 4 + Half * 2 + i % 4 / 2 + i % 2 * kLanes; }
};
template <int Half>
struct EveryOtherGroup {
  static constexpr int lane(int i) { return (i / 4 * 2 + Half) * 4 + i % 4; }
};

MSF_INLINE void transpose(Vec (&v)[kLanes]) {
  Vec next[kLanes];
  // Two rounds transpose every block of 4 x 4.
#pragma GCC unroll 2
  for (int round = 0; round < 2; ++round) {
#pragma GCC unroll 8
    for (int pair = 0; pair < kLanes / 2; ++pair) {
      const int from = pair / 2 * 4 + pair % 2;
      next[2 * pair] = shuffle<InterleaveWithinGroups<0>>(v[from], v[from + 2]);
      next[2 * pair + 1] = shuffle<InterleaveWithinGroups<1>>(v[from], v[from + 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) v[i] = next[i];
  }
  // The rest move those blocks across the diagonal.
#pragma GCC unroll 2
  for (int groups = 1; groups < kLanes / 4; groups *= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      const int from = i / 4 * 8 + i % 4;
      next[i] = shuffle<EveryOtherGroup<0>>(v[from], v[(from + 4) % kLanes]);
      next[i + kLanes / 2] = shuffle<EveryOtherGroup<1>>(v[from], v[(from + 4) % kLanes]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) v[i] = next[i];
  }
}

}  // namespace msf::cpu
