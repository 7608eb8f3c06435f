// Where attention keeps its matrices: tiles in shared memory, and results in a warp's registers.
#pragma once

#include "cuda/reduce.cuh"

namespace msf::cuda {

// The kernels of attention. Each holds other sums in its registers, and so has sizes of its own.
enum class Pass { kForward, kQueryGrad, kKeyGrad, kBiasGrad };

MSF_DEVICE int lane() { return threadIdx.x % kWarp; }

// A warp's kRows x kCols floats, as tensor cores leave them. Four neighbouring lanes share every
// eighth row, and each holds two columns in every eight. `r` counts a thread's own rows.
template <int kRows, int kCols>
struct Fragment {
  static constexpr int kThreadRows = kRows / 8, kThreadCols = kCols / 4;
  float values[kRows / 16][kCols / 8][4] = {};

  static MSF_DEVICE int row(int r) { return lane() / 4 + 8 * r; }
  static MSF_DEVICE int col(int c) { return c / 2 * 8 + lane() % 4 * 2 + c % 2; }
  // Which key of a KeyTile that column stands for.
  static MSF_DEVICE int key(int c) { return lane() % 4 * kThreadCols + c; }

  MSF_DEVICE float& at(int r, int c) { return values[r / 2][c / 2][r % 2 * 2 + c % 2]; }
  MSF_DEVICE float at(int r, int c) const { return values[r / 2][c / 2][r % 2 * 2 + c % 2]; }

  // Calls body(value, r, c), with the same element of each of `others` after them.
  template <class Body, class... Others>
  MSF_DEVICE void for_each(Body body, const Others&... others) {
    unrolled<kThreadRows * kThreadCols>([&](int i) {
      const int r = i % kThreadRows, c = i / kThreadRows;
      body(at(r, c), r, c, others.at(r, c)...);
    });
  }
};

// Some rows of one head, in any tensor of one shape: queries and outputs, or keys and values. Those
// past `count`, and the columns past `width`, read as zeros.
struct Rows {
  int64_t first, stride;
  int count, width;

  MSF_DEVICE int64_t offset(int row, int col) const { return first + row * stride + col; }
};

// Padding by 16 bytes puts each of eight rows in banks of its own.
template <class T, int kRows, int kCols>
struct alignas(16) Tile {
  static constexpr int kHeight = kRows;
  T at[kRows][kCols + 16 / sizeof(T)];

  static MSF_DEVICE int slot(int row) { return row; }
};

// Sums over keys may take them in any order. In this one a thread's columns of the scores are
// neighbouring keys, so it can read their bias and mask 16 bytes at a time.
template <class T, int kRows, int kCols>
struct KeyTile : Tile<T, kRows, kCols> {
  // The inverse of Fragment::key. It only moves bits, so it distributes over disjoint ones.
  static MSF_DEVICE int slot(unsigned key) {
    const unsigned holder = key / (kRows / 4), c = key % (kRows / 4);
    return c / 2 * 8 + holder * 2 + c % 2;
  }
};

}  // namespace msf::cuda
