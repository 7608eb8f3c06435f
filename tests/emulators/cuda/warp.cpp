// The instructions that a whole warp executes together, with the fragment layouts of the PTX
// manual. There, lane 4g + t holds columns 2t and 2t + 1 of row g of each 8x8 matrix.
#include <cmath>
#include <cstring>

#include "simt.h"
#include "tests/emulators/floats.h"

namespace simt {
namespace {

template <class Operands>
struct Warp {
  void* const (&lanes)[kLanes];

  Operands& operator[](int lane) const { return *static_cast<Operands*>(lanes[lane]); }
};

template <bool kTransposed>
void distribute(Warp<MatrixRows> warp) {
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      const auto at = [&](int row, int col) -> uint32_t {
        return kTransposed ? warp[8 * matrix + col].row[row] : warp[8 * matrix + row].row[col];
      };
      warp[lane].fragments[matrix] = at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1)
                                                                      << 16;
    }
  }
}

template <class T>
void multiply(Warp<Mma> warp) {
  float a[16][16], b[16][8], c[16][8] = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int odd = 0; odd < 2; ++odd) {
      const auto half_of = [&](uint32_t pair) { return T{uint16_t(pair >> 16 * odd)}.value(); };
      const int g = lane / 4, k = lane % 4 * 2 + odd;
      for (int i = 0; i < 4; ++i) a[g + i % 2 * 8][k + i / 2 * 8] = half_of(warp[lane].a[i]);
      for (int i = 0; i < 2; ++i) b[k + i * 8][g] = half_of(warp[lane].b[i]);
    }
  }
  for (int m = 0; m < 16; ++m) {
    for (int k = 0; k < 16; ++k) {
      for (int n = 0; n < 8; ++n) c[m][n] += a[m][k] * b[k][n];
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) warp[lane].c[i] += c[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  }
}

float tf32(uint32_t word) {
  float value;
  word &= 0xffffe000;
  memcpy(&value, &word, sizeof value);
  return value;
}

float toward_zero(double exact) {
  const float nearest = static_cast<float>(exact);
  return std::abs(nearest) > std::abs(exact) ? std::nextafter(nearest, 0.0f) : nearest;
}

}  // namespace

// Lane 4g + t holds columns t and t + 4 of rows g and g + 8. Sums round toward zero, as on a card.
void mma_tf32(void* const (&lanes)[kLanes]) {
  const Warp<Mma> warp{lanes};
  double a[16][8], b[8][8];  // The second is transposed.
  for (int lane = 0; lane < kLanes; ++lane) {
    const int g = lane / 4, t = lane % 4;
    for (int i = 0; i < 4; ++i) a[g + i % 2 * 8][t + i / 2 * 4] = tf32(warp[lane].a[i]);
    for (int i = 0; i < 2; ++i) b[g][t + i * 4] = tf32(warp[lane].b[i]);
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const int row = lane / 4 + i / 2 * 8, col = lane % 4 * 2 + i % 2;
      double sum = warp[lane].c[i];
      for (int k = 0; k < 8; ++k) sum += a[row][k] * b[col][k];
      warp[lane].c[i] = toward_zero(sum);
    }
  }
}

void shuffle(void* const (&lanes)[kLanes]) {
  const Warp<Shuffle> warp{lanes};
  uint64_t taken[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) taken[lane] = warp[warp[lane].source % kLanes].value;
  for (int lane = 0; lane < kLanes; ++lane) warp[lane].value = taken[lane];
}

void ldmatrix(void* const (&lanes)[kLanes]) { distribute<false>({lanes}); }
void ldmatrix_transposed(void* const (&lanes)[kLanes]) { distribute<true>({lanes}); }
void mma_half(void* const (&lanes)[kLanes]) { multiply<emulator::Half>({lanes}); }
void mma_bfloat16(void* const (&lanes)[kLanes]) { multiply<emulator::BFloat16>({lanes}); }

}  // namespace simt
