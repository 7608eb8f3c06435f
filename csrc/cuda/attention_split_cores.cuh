// Attention's two products in float32, on tensor cores. Those keep 11 bits of a factor, so each
// factor is split in two, and three products stand for one:
//
//   a * b = a_high * b_high + a_high * b_low + a_low * b_high, to within 2^-21
//
// Tensor cores also round their sums toward zero, and over a long sum that error adds up. So each
// run of a few products starts from zero, and plain cores add it to the total.
#pragma once

#include "cuda/attention_operands.cuh"

namespace msf::cuda {

constexpr uint32_t kTf32Bits = 0xffffe000;

// N floats of an operand. `high` is the nearest TF32, and high + low is exact.
template <int N>
struct Halves {
  uint32_t high[N], low[N];

  Halves() = default;
  MSF_DEVICE explicit Halves(const uint32_t (&words)[N]) {
    unrolled<N>([&](int i) {
      high[i] = (words[i] + 0x1000) & kTf32Bits;
      low[i] = difference(words[i], high[i]);
    });
  }

  // The one bit of `low` that a tensor core drops.
  MSF_DEVICE uint32_t last_bit(int i) const { return difference(low[i], low[i] & kTf32Bits); }

 private:
  static MSF_DEVICE uint32_t difference(uint32_t a, uint32_t b) {
    return same_bits<uint32_t>(same_bits<float>(a) - same_bits<float>(b));
  }
};

template <int kSize, Pass kPass>
struct SplitCores : Operands<float, kSize, 16> {
  using Base = Operands<float, kSize, 16>;
  // These spill no register, and fit the 99 kB of sm_86.
  static constexpr int kStep = (kPass == Pass::kForward ? 64 : 32) / (kSize > 64 ? 2 : 1);
  static constexpr int kStages = kSize > 64 ? 1 : 2;
  static constexpr int kRun = 2;  // Of products, each eight deep.

  // The kernel that owns keys has the factors of the scores the other way round. It swaps the two
  // small terms as well, and so gets the forward pass's bits.
  static MSF_DEVICE void multiply(float (&c)[4], const Halves<4>& a, const Halves<2>& b) {
    if (kPass == Pass::kKeyGrad) mma<float>(c, a.low, b.high[0], b.high[1]);
    mma<float>(c, a.high, b.low[0], b.low[1]);
    if (kPass != Pass::kKeyGrad) mma<float>(c, a.low, b.high[0], b.high[1]);
    mma<float>(c, a.high, b.high[0], b.high[1]);
  }

  // The warp's rows of a, times the transpose of b.
  template <int kHeight, int kCols>
  static MSF_DEVICE Fragment<16, kCols> times_transposed(const Tile<float, kHeight, kSize>& a,
                                                         const Tile<float, kCols, kSize>& b) {
    Fragment<16, kCols> c;
#pragma unroll 1
    for (int first = 0; first < kSize / 8; first += kRun) {
      Fragment<16, kCols> run;
      unrolled<kRun>([&](int k) {
        const Halves<4> left(Base::left_operand(a, first + k).strips[0]);
        unrolled<kCols / 16>([&](int n) {
          uint32_t right[4];
          Base::transposed_operands(right, b, n, first + k);
          multiply(run.values[0][2 * n], left, Halves<2>({right[0], right[1]}));
          multiply(run.values[0][2 * n + 1], left, Halves<2>({right[2], right[3]}));
        });
      });
      c.for_each([](float& total, int, int, float part) { total += part; }, run);
    }
    return c;
  }

  // c += a * b. A result has the layout of a left operand whose even columns come first, so the
  // rows of b are taken in that order.
  template <int kCols>
  static MSF_DEVICE void add_product(Fragment<16, kSize>& c, const Fragment<16, kCols>& a,
                                     const Tile<float, kCols, kSize>& b) {
    const auto* rows = b.at + lane() % 4 * 2;
    const auto word = [](float x) { return same_bits<uint32_t>(x); };
    unrolled<kCols / 8 / kRun>([&](int part) {
      Halves<4> left[kRun];
      unrolled<kRun>([&](int k) {
        const float* x = a.values[0][part * kRun + k];
        left[k] = Halves<4>({word(x[0]), word(x[2]), word(x[1]), word(x[3])});
      });
      unrolled<kSize / 8>([&](int n) {
        float run[4] = {};
        unrolled<kRun>([&](int k) {
          const int row = 8 * (part * kRun + k), col = 8 * n + lane() / 4;
          const Halves<2> right({word(rows[row][col]), word(rows[row + 1][col])});
          if constexpr (kPass == Pass::kForward) {  // A weight of 1 must give exactly its value.
            mma<float>(run, left[k].high, right.last_bit(0), right.last_bit(1));
          }
          multiply(run, left[k], right);
        });
        unrolled<4>([&](int i) { c.values[0][n][i] += run[i]; });
      });
    });
  }
};

}  // namespace msf::cuda
