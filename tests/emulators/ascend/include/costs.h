// A model of how long each instruction keeps its pipe busy on an Atlas A2, from the throughput
// tables in the appendix of CANN's API manual. The tables give no latency, so none is counted: not
// of starting an instruction, nor of a barrier or a flag. Sums of these costs are lower bounds.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>

namespace npu::cost {

constexpr int64_t steps(int64_t amount, int64_t step) { return (amount + step - 1) / step; }

// Cycles for each repeat of a vector instruction: 256 bytes of its widest operand, used or not.
constexpr int kSimple = 1;         // All that is not named below, BlockReduce included.
constexpr int kExpDivSqrt = 2;     // On floats.
constexpr int kThreeOperands = 2;  // MulAddDst, and FusedMulAdd on three different addresses.
constexpr int kWholeReduce = 7;

// The buffer has 16 groups of banks, and each serves one block in a cycle. So a repeat takes this
// long to reach blocks that lie `stride` apart. Conflicts between operands are not counted.
constexpr int bank_turns(int stride) { return stride ? std::max(1, std::gcd(stride, 16) / 2) : 1; }

// Of 16-bit operands.
constexpr int64_t product(int64_t m, int64_t n, int64_t k) {
  return steps(m, 16) * steps(n, 16) * steps(k, 16);
}
constexpr int64_t load_to_l0a(int64_t bytes) { return steps(bytes, 256); }
constexpr int64_t load_to_l0b(int64_t bytes) { return steps(bytes, 128); }

// An assumption. The tables have no path to or from global memory, so MTE2, MTE3 and FIX all get
// the rate of FIX into L1. What the cores share, L2 and memory, is in bench/ascend_model.py.
constexpr int64_t copy(int64_t bytes) { return steps(bytes, 128); }

}  // namespace npu::cost
