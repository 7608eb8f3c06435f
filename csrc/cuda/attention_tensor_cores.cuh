// Attention's two products in 16 bits, on tensor cores.
#pragma once

#include "cuda/attention_operands.cuh"

namespace msf::cuda {

// Forward a warp owns 32 rows, so that each tile of keys or values that it reads feeds two
// products. Backward holds twice the sums in its registers, and has room for 16.
template <class T, int kSize, Pass kPass, int kRows = kPass == Pass::kForward ? 32 : 16>
struct TensorCores : Operands<T, kSize, kRows> {
  using Base = Operands<T, kSize, kRows>;
  using LeftOperand = typename Base::LeftOperand;
  static constexpr int kStrips = Base::kStrips;
  // How many rows a step brings in, and how many of backward's steps have room in shared memory.
  static constexpr int kStep = kPass != Pass::kForward && kSize > 64 ? 32 : 64, kStages = 2;

  // Adds to the 16 columns of c that begin at 16 * n.
  template <int kCols>
  static MSF_DEVICE void multiply(Fragment<kRows, kCols>& c, int n, const LeftOperand& left,
                                  const uint32_t (&right)[4]) {
    unrolled<kStrips>([&](int m) {
      mma<T>(c.values[m][2 * n], left.strips[m], right[0], right[1]);
      mma<T>(c.values[m][2 * n + 1], left.strips[m], right[2], right[3]);
    });
  }

  // The warp's rows of a, times the transpose of b.
  template <class Left, int kCols>
  static MSF_DEVICE Fragment<kRows, kCols> times_transposed(const Left& a,
                                                            const Tile<T, kCols, kSize>& b) {
    Fragment<kRows, kCols> c;
    unrolled<kSize / 16>([&](int k) {
      const LeftOperand left = Base::left_operand(a, k);
      unrolled<kCols / 16>([&](int n) {
        uint32_t right[4];
        Base::transposed_operands(right, b, n, k);
        multiply(c, n, left, right);
      });
    });
    return c;
  }

  // c += a * b. Two results side by side have the layout of a left operand, once they are rounded.
  template <int kCols>
  static MSF_DEVICE void add_product(Fragment<kRows, kSize>& c, const Fragment<kRows, kCols>& a,
                                     const Tile<T, kCols, kSize>& b) {
    const auto* rows = b.at + lane() % 16;
    unrolled<kCols / 16>([&](int k) {
      LeftOperand left;
      unrolled<kStrips * 4>([&](int i) {
        const float* pair = &a.values[i / 4][2 * k + i / 2 % 2][i % 2 * 2];
        const Pack<T, 2> rounded = narrow<T>(Floats<2>{{pair[0], pair[1]}});
        memcpy(&left.strips[i / 4][i % 4], &rounded, 4);
      });
      unrolled<kSize / 16>([&](int n) {
        uint32_t right[4];
        load_matrices<true>(right, &rows[16 * k][lane() / 16 * 8] + 16 * n);
        multiply(c, n, left, right);
      });
    });
  }
};

}  // namespace msf::cuda
