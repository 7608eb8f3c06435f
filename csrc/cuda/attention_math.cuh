// The two matrix products of attention, on tensor cores or without. Both keep their results in the
// tensor cores' layout, so that one set of kernels serves both.
#pragma once

#include "cuda/attention_fragment.cuh"

namespace msf::cuda {

// For sm_80 and newer, and rows that are aligned to 16 bytes. A warp owns kRows rows, in strips of
// 16, and each right operand that it loads serves all its strips.
template <class T, int kSize, int kRows>
struct TensorCores {
  using Element = T;
  static constexpr int kHeadSize = kSize, kWarpRows = kRows, kStrips = kRows / 16, kThreads = 128;
  // How many rows a step brings in. Backward holds twice the sums in its registers.
  static constexpr int kStep = 64, kGradStep = kSize > 64 ? 32 : 64, kGradStages = 2;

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
    static constexpr int kPerRow = kSize / 8, kPassRows = kThreads / kPerRow;
    static MSF_DEVICE int row() { return threadIdx.x / kPerRow; }
    static MSF_DEVICE int col() { return threadIdx.x % kPerRow * 8; }

    int64_t offset_, stride_;
    int rows_left_;
  };
  static MSF_DEVICE void fetch(float& to, const float* from, int i, int count) {
    copy_async<4>(&to, from + (i < count ? i : 0), i < count);
  }
  static MSF_DEVICE void wait() { wait_for_copies(); }

  // Sixteen columns of the warp's rows.
  struct LeftOperand {
    uint32_t strips[kStrips][4];
  };
  struct HeldRows {
    LeftOperand operands[kSize / 16];
  };

  template <int kHeight>
  static MSF_DEVICE LeftOperand left_operand(const Tile<T, kHeight, kSize>& a, int k) {
    LeftOperand left;
    const auto* rows = a.at + warp_row() + lane() % 16;
    unrolled<kStrips>([&](int m) {
      load_matrices<false>(left.strips[m], &rows[16 * m][lane() / 16 * 8] + 16 * k);
    });
    return left;
  }
  static MSF_DEVICE LeftOperand left_operand(const HeldRows& a, int k) { return a.operands[k]; }

  // The warp's rows of a tile, for many products: in registers, unless the sums leave no room.
  template <int kHeight>
  static MSF_DEVICE decltype(auto) hold(const Tile<T, kHeight, kSize>& a) {
    if constexpr (kSize > 64) {
      return a;
    } else {
      HeldRows held;
      unrolled<kSize / 16>([&](int k) { held.operands[k] = left_operand(a, k); });
      return held;
    }
  }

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
    const auto* rows = b.at + lane() / 16 * 8 + lane() % 8;
    unrolled<kSize / 16>([&](int k) {
      const LeftOperand left = left_operand(a, k);
      unrolled<kCols / 16>([&](int n) {
        uint32_t right[4];
        load_matrices<false>(right, &rows[16 * n][lane() / 8 % 2 * 8] + 16 * k);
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

// For any card, dtype and alignment. Tiles hold floats, and fit the 64 kB of sm_75.
template <int kSize>
struct PlainCores {
  using Element = float;
  static constexpr int kHeadSize = kSize, kWarpRows = 16, kThreads = kSize > 64 ? 64 : 128;
  static constexpr int kStep = 32, kGradStep = kSize > 64 ? 16 : 32, kGradStages = 1;

  static MSF_DEVICE int warp_row() { return threadIdx.x / kWarp * kWarpRows; }

  class Reader {
   public:
    MSF_DEVICE explicit Reader(const Rows& rows) : rows_(rows) {}

    template <class Target>
    MSF_DEVICE void fetch(Target& tile, Span from) const {
#pragma unroll 4
      for (int i = threadIdx.x; i < Target::kHeight * kSize; i += kThreads) {
        const int row = i / kSize, col = i % kSize;
        const bool is_present = row < rows_.count && col < rows_.width;
        tile.at[tile.slot(row)][col] = is_present ? load<1>(from, rows_.offset(row, col))[0] : 0;
      }
    }

    MSF_DEVICE void advance(int rows) { rows_.first += rows * rows_.stride, rows_.count -= rows; }

   private:
    Rows rows_;
  };
  static MSF_DEVICE void fetch(float& to, const float* from, int i, int count) {
    to = i < count ? from[i] : 0;
  }
  static MSF_DEVICE void wait() {}

  template <int kHeight>
  static MSF_DEVICE const auto& hold(const Tile<float, kHeight, kSize>& a) {
    return a;
  }

  template <int kHeight, int kCols>
  static MSF_DEVICE Fragment<16, kCols> times_transposed(const Tile<float, kHeight, kSize>& a,
                                                         const Tile<float, kCols, kSize>& b) {
    Fragment<16, kCols> product;
#pragma unroll 2
    for (int k = 0; k < kSize; k += 4) {
      product.for_each([&](float& sum, int r, int c) {
        const Floats<4> left = pack_at<4>(&a.at[warp_row() + product.row(r)][k]);
        const Floats<4> right = pack_at<4>(&b.at[product.col(c)][k]);
        unrolled<4>([&](int i) { sum = fmaf(left[i], right[i], sum); });
      });
    }
    return product;
  }

  template <int kCols>
  static MSF_DEVICE void add_product(Fragment<16, kSize>& sums, const Fragment<16, kCols>& a,
                                     const Tile<float, kCols, kSize>& b) {
    unrolled<kCols / 4>([&](int i) {
#pragma unroll 1
      for (int holder = 0; holder < 4; ++holder) {  // Of this column, among the row's four lanes.
        const int source = lane() / 4 * 4 + holder;
        const float left[] = {__shfl_sync(kAllLanes, a.at(0, i), source),
                              __shfl_sync(kAllLanes, a.at(1, i), source)};
        const float* right = b.at[i / 2 * 8 + 2 * holder + i % 2];
        sums.for_each(
            [&](float& sum, int r, int c) { sum = fmaf(left[r], right[sums.col(c)], sum); });
      }
    });
  }

  static MSF_DEVICE float partial_dot(Span a, Span b, const Rows& rows, int row) {
    float sum = 0;
    with_float_type(a.dtype, [&](auto element) {
      using T = decltype(element);
      const T *x = a.as<T>() + rows.offset(row, 0), *y = b.as<T>() + rows.offset(row, 0);
#pragma unroll 4
      for (int col = lane() % 4; col < rows.width; col += 4) {
        sum = fmaf(widen(x[col]), widen(y[col]), sum);
      }
    });
    return sum;
  }

  static MSF_DEVICE void store_pair(Span to, const Rows& rows, int row, int col,
                                    const Floats<2> pair) {
    store(to, rows.offset(row, col), Floats<1>{{pair[0]}});
    if (col + 1 < rows.width) store(to, rows.offset(row, col + 1), Floats<1>{{pair[1]}});
  }
};

}  // namespace msf::cuda
