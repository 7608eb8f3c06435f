// The most arithmetic that this instruction set can do here, for the benchmark's share of the
// limit.
#include "cpu/pool.h"
#include "cpu/simd.h"

// Runs independent multiply-adds on every thread, and returns how many FLOPs that was.
extern "C" __attribute__((visibility("default"))) int64_t MultiplyAdds(int64_t rounds) {
  using namespace msf::cpu;
  constexpr int kSums = 12;  // More than any CPU has in flight.
  const int tasks = 8 * thread_count();
  parallel_for(tasks, [&](int64_t task) {
    Vec sums[kSums], factor = splat(1.0f / (2 + task));
    for (int i = 0; i < kSums; ++i) sums[i] = splat(i);
    for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
      for (Vec& sum : sums) sum = sum * factor + factor;
    }
    Vec total{};
    for (Vec sum : sums) total += sum;
    [[maybe_unused]] volatile float kept = sum_lanes(total);
  });
  return 2 * rounds * tasks * kSums * kLanes;
}
