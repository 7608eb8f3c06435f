// How tiles reach the tensor cores of sm_80 and newer, from rows that are aligned to 16 bytes.
#pragma once

#include "cuda/attention_fragment.cuh"

namespace msf::cuda {

// A warp owns kRows rows, in strips of 16, and each right operand that it loads serves all of them.
template <class T, int kSize, int kRows>
struct Operands {
  using Element = T;
  static constexpr int kHeadSize = kSize, kWarpRows = kRows, kStrips = kRows / 16, kThreads = 128;
  static constexpr int kPack = 16 / sizeof(T), kDepth = 2 * kPack;  // Of a copy, and of a product.

  static MSF_DEVICE int warp_row() { return threadIdx.x / kWarp * kWarpRows; }

  // Fetches tiles from a run of rows. A thread finds its offset once, and then only adds to it.
  class Reader {
   public:
    MSF_DEVICE explicit Reader(const Rows& rows)
        : offset_(rows.offset(row(), col())),
          stride_(rows.stride),
          rows_left_(col() < rows.width ? rows.count - row() : 0) {}

    template <class Target>
    MSF_DEVICE void fetch(Target& tile, Span from) const {
      auto* to = tile.at + tile.slot(row());
      const T* source = from.as<T>() + offset_;
      unrolled<Target::kHeight / kPassRows>([&](int pass) {
        const int below = pass * kPassRows;
        copy_async<16>(&to[tile.slot(below)][col()], source, below < rows_left_);
        source += kPassRows * stride_;
      });
    }

    MSF_DEVICE void advance(int rows) { offset_ += rows * stride_, rows_left_ -= rows; }

   private:
    static constexpr int kPerRow = kSize / kPack, kPassRows = kThreads / kPerRow;
    static MSF_DEVICE int row() { return threadIdx.x / kPerRow; }
    static MSF_DEVICE int col() { return threadIdx.x % kPerRow * kPack; }

    int64_t offset_, stride_;
    int rows_left_;
  };
  static MSF_DEVICE void fetch(float& to, const float* from, int i, int count) {
    copy_async<4>(&to, from + (i < count ? i : 0), i < count);
  }
  static MSF_DEVICE void wait() { wait_for_copies(); }

  // One product's columns of the warp's rows.
  struct LeftOperand {
    uint32_t strips[kStrips][4];
  };
  struct HeldRows {
    LeftOperand operands[kSize / kDepth];
  };

  template <int kHeight>
  static MSF_DEVICE LeftOperand left_operand(const Tile<T, kHeight, kSize>& a, int k) {
    LeftOperand left;
    const auto* rows = a.at + warp_row() + lane() % 16;
    unrolled<kStrips>([&](int m) {
      load_matrices<false>(left.strips[m], &rows[16 * m][lane() / 16 * kPack] + kDepth * k);
    });
    return left;
  }
  static MSF_DEVICE LeftOperand left_operand(const HeldRows& a, int k) { return a.operands[k]; }

  // The kth columns of 16 rows from 16 * n on, as the right operands of two products.
  template <int kHeight>
  static MSF_DEVICE void transposed_operands(uint32_t (&right)[4], const Tile<T, kHeight, kSize>& b,
                                             int n, int k) {
    const auto* rows = b.at + lane() / 16 * 8 + lane() % 8;
    load_matrices<false>(right, &rows[16 * n][lane() / 8 % 2 * kPack] + kDepth * k);
  }

  // The warp's rows of a tile, for many products: in registers, unless the sums leave no room.
  template <int kHeight>
  static MSF_DEVICE decltype(auto) hold(const Tile<T, kHeight, kSize>& a) {
    if constexpr (kSize > 64 || sizeof(T) > 2) {
      return a;
    } else {
      HeldRows held;
      unrolled<kSize / kDepth>([&](int k) { held.operands[k] = left_operand(a, k); });
      return held;
    }
  }

  // This lane's quarter of the dot product of a row of a and the same row of b.
  static MSF_DEVICE float partial_dot(Span a, Span b, const Rows& rows, int row) {
    float sum = 0;
    unrolled<kSize / 32>([&](int pass) {
      const int col = 32 * pass + lane() % 4 * 8, inside = min(col, rows.width - 8);
      const Floats<8> x = widen(load_words<8>(a.as<T>() + rows.offset(row, inside)));
      const Floats<8> y = widen(load_words<8>(b.as<T>() + rows.offset(row, inside)));
      if (col < rows.width) unrolled<8>([&](int i) { sum = fmaf(x[i], y[i], sum); });
    });
    return sum;
  }

  static MSF_DEVICE void store_pair(Span to, const Rows& rows, int row, int col,
                                    const Floats<2> pair) {
    pack_at<2>(to.as<T>() + rows.offset(row, col)) = narrow<T>(pair);
  }
};

}  // namespace msf::cuda
