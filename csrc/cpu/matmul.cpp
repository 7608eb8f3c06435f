#include "cpu/matmul.h"

#include "cpu/memory.h"

namespace msf::cpu {
namespace {

// Height x Width sums, Width vectors of b and one broadcast of a fill the register file.
constexpr int kHeight = 6, kWidth = kRegisters == 32 ? 4 : 2;

template <int Height, int Width>
MSF_INLINE void block(Into into, Rows<float> c, Scalars a, Rows<const float> b, int64_t depth) {
  Vec sum[Height][Width] = {};
  for (int64_t k = 0; k < depth; ++k, a.data += a.col, b.data += b.pitch) {
    Vec row[Width];
#pragma GCC unroll 4
    for (int j = 0; j < Width; ++j) row[j] = load(b.data + j * kLanes);
#pragma GCC unroll 6
    for (int i = 0; i < Height; ++i) {
      const Vec factor = splat(a.data[i * a.row]);
#pragma GCC unroll 4
      for (int j = 0; j < Width; ++j) sum[i][j] += factor * row[j];
    }
  }
#pragma GCC unroll 6
  for (int i = 0; i < Height; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < Width; ++j) {
      float* to = c.data + i * c.pitch + j * kLanes;
      store(to, into == Into::kAdd ? load(to) + sum[i][j] : sum[i][j]);
    }
  }
}

// Covers m rows with the tallest blocks that fit.
template <int Height, int Width>
void column(Into into, Rows<float> c, Scalars a, Rows<const float> b, int64_t m, int64_t depth) {
  for (; m >= Height; m -= Height, c.data += Height * c.pitch, a.data += Height * a.row) {
    block<Height, Width>(into, c, a, b, depth);
  }
  if constexpr (Height > 1) {
    if (m > 0) column<Height - 1, Width>(into, c, a, b, m, depth);
  }
}

template <int Width>
void columns(Into into, Rows<float> c, Scalars a, Rows<const float> b, int64_t m, int64_t vectors,
             int64_t depth) {
  for (; vectors >= Width; vectors -= Width, c.data += Width * kLanes, b.data += Width * kLanes) {
    column<kHeight, Width>(into, c, a, b, m, depth);
  }
  if constexpr (Width > 1) {
    if (vectors > 0) columns<Width - 1>(into, c, a, b, m, vectors, depth);
  }
}

}  // namespace

void matmul(Into into, Rows<float> c, Scalars a, Rows<const float> b, int64_t m, int64_t vectors,
            int64_t depth) {
  columns<kWidth>(into, c, a, b, m, vectors, depth);
}

}  // namespace msf::cpu
