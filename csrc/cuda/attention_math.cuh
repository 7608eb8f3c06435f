// The two matrix products of attention, on tensor cores or without. Both keep their results in the
// tensor cores' layout, so that one set of kernels serves both.
#pragma once

#include "core/attention.h"
#include "cuda/reduce.cuh"

namespace msf::cuda {

constexpr int kWarpRows = 16;

MSF_DEVICE int lane() { return threadIdx.x % kWarp; }
MSF_DEVICE int warp_row() { return threadIdx.x / kWarp * kWarpRows; }

// A warp's 16 x kCols floats. Four neighbouring lanes share two rows, an upper and a lower `half`,
// and each holds two columns in every eight.
template <int kCols>
struct Fragment {
  float values[kCols / 8][4] = {};

  static MSF_DEVICE int row(int half) { return lane() / 4 + 8 * half; }

  // Calls body(value, half, column), with the same element of each of `others` after them.
  template <class Body, class... Others>
  MSF_DEVICE void for_each(Body body, const Others&... others) {
    unrolled<kCols / 2>([&](int i) {
      const int n = i / 4, e = i % 4;
      body(values[n][e], e / 2, 8 * n + lane() % 4 * 2 + e % 2, others.values[n][e]...);
    });
  }
};

// Some rows of one head. Those past `count`, and the columns past `width`, read as zeros.
struct Rows {
  Span first;
  int64_t stride;
  int count, width;
};

// In shared memory. Padding by 16 bytes puts each of eight rows in banks of its own.
template <class T, int kRows, int kCols>
struct alignas(16) Tile {
  T at[kRows][kCols + 16 / sizeof(T)];
};

// For sm_80 and newer, and rows that are aligned to 16 bytes.
template <class T, int kSize>
struct TensorCores {
  using Element = T;
  static constexpr int kHeadSize = kSize, kThreads = 128, kStages = 2;
  // How many rows a step brings in. Backward holds twice the sums in its registers.
  static constexpr int kStep = 64, kGradStep = kSize > 64 ? 32 : 64;

  template <int kRows>
  static MSF_DEVICE void fetch(Tile<T, kRows, kSize>& tile, const Rows& from) {
    constexpr int kPerRow = kSize / 8;
    const int col = threadIdx.x % kPerRow * 8;
    unrolled<kRows * kPerRow / kThreads>([&](int pass) {
      const int row = pass * (kThreads / kPerRow) + threadIdx.x / kPerRow;
      const bool is_present = row < from.count && col < from.width;
      const T* source = from.first.as<T>() + (is_present ? row * from.stride + col : 0);
      copy_async<16>(&tile.at[row][col], source, is_present);
    });
  }
  static MSF_DEVICE void fetch(float& to, const float* from, int i, int count) {
    copy_async<4>(&to, from + (i < count ? i : 0), i < count);
  }
  static MSF_DEVICE void wait() { wait_for_copies(); }

  // The warp's rows of a, times the transpose of b.
  template <int kRows, int kCols>
  static MSF_DEVICE Fragment<kCols> times_transposed(const Tile<T, kRows, kSize>& a,
                                                     const Tile<T, kCols, kSize>& b) {
    Fragment<kCols> c;
    unrolled<kSize / 16>([&](int k) {
      uint32_t left[4], right[4];
      load_matrices<false>(left, &a.at[warp_row() + lane() % 16][16 * k + lane() / 16 * 8]);
      unrolled<kCols / 16>([&](int n) {
        const int row = 16 * n + lane() / 16 * 8 + lane() % 8;
        load_matrices<false>(right, &b.at[row][16 * k + lane() / 8 % 2 * 8]);
        mma<T>(c.values[2 * n], left, right[0], right[1]);
        mma<T>(c.values[2 * n + 1], left, right[2], right[3]);
      });
    });
    return c;
  }

  // c += a * b. Two results side by side have the layout of a left operand, once they are rounded.
  template <int kCols>
  static MSF_DEVICE void add_product(Fragment<kSize>& c, const Fragment<kCols>& a,
                                     const Tile<T, kCols, kSize>& b) {
    unrolled<kCols / 16>([&](int k) {
      uint32_t left[4], right[4];
      unrolled<4>([&](int i) {
        const float* pair = &a.values[2 * k + i / 2][i % 2 * 2];
        const Pack<T, 2> rounded = narrow<T>(Floats<2>{{pair[0], pair[1]}});
        memcpy(&left[i], &rounded, 4);
      });
      unrolled<kSize / 16>([&](int n) {
        load_matrices<true>(right, &b.at[16 * k + lane() % 16][16 * n + lane() / 16 * 8]);
        mma<T>(c.values[2 * n], left, right[0], right[1]);
        mma<T>(c.values[2 * n + 1], left, right[2], right[3]);
      });
    });
  }

  static MSF_DEVICE void store_pair(const Rows& to, int row, int col, const Floats<2> pair) {
    pack_at<2>(to.first.as<T>() + row * to.stride + col) = narrow<T>(pair);
  }
};

// For any card, dtype and alignment. Tiles hold floats, and fit the 64 kB of sm_75.
template <int kSize>
struct PlainCores {
  using Element = float;
  static constexpr int kHeadSize = kSize, kThreads = kSize > 64 ? 64 : 128, kStages = 1;
  static constexpr int kStep = 32, kGradStep = kSize > 64 ? 16 : 32;

  template <int kRows>
  static MSF_DEVICE void fetch(Tile<float, kRows, kSize>& tile, const Rows& from) {
#pragma unroll 4
    for (int i = threadIdx.x; i < kRows * kSize; i += kThreads) {
      const int row = i / kSize, col = i % kSize;
      const bool is_present = row < from.count && col < from.width;
      tile.at[row][col] = is_present ? load<1>(from.first, row * from.stride + col)[0] : 0;
    }
  }
  static MSF_DEVICE void fetch(float& to, const float* from, int i, int count) {
    to = i < count ? from[i] : 0;
  }
  static MSF_DEVICE void wait() {}

  template <int kRows, int kCols>
  static MSF_DEVICE Fragment<kCols> times_transposed(const Tile<float, kRows, kSize>& a,
                                                     const Tile<float, kCols, kSize>& b) {
    Fragment<kCols> c;
#pragma unroll 2
    for (int k = 0; k < kSize; k += 4) {
      c.for_each([&](float& sum, int half, int col) {
        const Floats<4> left = pack_at<4>(&a.at[warp_row() + c.row(half)][k]);
        const Floats<4> right = pack_at<4>(&b.at[col][k]);
        unrolled<4>([&](int i) { sum = fmaf(left[i], right[i], sum); });
      });
    }
    return c;
  }

  template <int kCols>
  static MSF_DEVICE void add_product(Fragment<kSize>& c, const Fragment<kCols>& a,
                                     const Tile<float, kCols, kSize>& b) {
    unrolled<kCols / 4>([&](int i) {
      const int n = i / 2, odd = i % 2;
#pragma unroll 1
      for (int holder = 0; holder < 4; ++holder) {  // Of this column, among the row's four lanes.
        const int source = lane() / 4 * 4 + holder;
        const float left[] = {__shfl_sync(kAllLanes, a.values[n][odd], source),
                              __shfl_sync(kAllLanes, a.values[n][2 + odd], source)};
        const float* right = b.at[8 * n + 2 * holder + odd];
        c.for_each([&](float& sum, int half, int col) { sum = fmaf(left[half], right[col], sum); });
      }
    });
  }

  static MSF_DEVICE void store_pair(const Rows& to, int row, int col, const Floats<2> pair) {
    store(to.first, row * to.stride + col, Floats<1>{{pair[0]}});
    if (col + 1 < to.width) store(to.first, row * to.stride + col + 1, Floats<1>{{pair[1]}});
  }
};

}  // namespace msf::cuda
