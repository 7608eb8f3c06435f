#include "cpu/matmul.h"

namespace msf::cpu {
namespace {

template <bool InPairs, bool Prefetches, int Height, int Width>
MSF_INLINE void block(Sums c, Scalars a, Panels b, int64_t words) {
  Vec sum[Height][Width] = {};
  const auto step = [&]() __attribute__((always_inline)) {
    Vec row[Width];
#pragma GCC unroll 4
    for (int j = 0; j < Width; ++j) row[j] = load(b.data + j * kLanes);
#pragma GCC unroll 6
    for (int i = 0; i < Height; ++i) {
      const Vec factor = broadcast_word(a.data + i * a.row);
#pragma GCC unroll 4
      for (int j = 0; j < Width; ++j) multiply_add<InPairs>(sum[i][j], factor, row[j]);
    }
    a.data += a.col;
    b.data += b.pitch;
  };
  for (; words >= kCacheLine; words -= kCacheLine) {
    if constexpr (Prefetches) {
      // The next sliver. Each row a little further on, or rows that are pages apart would fill one
      // set of the cache.
#pragma GCC unroll 6
      for (int i = 0; i < Height; ++i) {
        prefetch(a.data, (a.step + i * a.row + (i + 1) * kCacheLine) * sizeof(float));
      }
    }
#pragma GCC unroll 4
    for (int k = 0; k < kCacheLine; ++k) step();
  }
  for (; words > 0; --words) step();
#pragma GCC unroll 6
  for (int i = 0; i < Height; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < Width; ++j) {
      float* to = c.data + i * c.pitch + j * kLanes;
      store(to, sum[i][j] * c.scale + (c.into == Into::kAdd ? load(to) : Vec{}));
    }
  }
}

// A sum's rounding errors grow with its length, so a long one is made of shorter ones.
template <bool InPairs, bool Prefetches, int Height, int Width>
MSF_INLINE void chains(Sums c, Scalars a, Panels b, int64_t words) {
  constexpr int64_t kLongestChain = 384;
  do {
    const int64_t chain = std::min(words, kLongestChain);
    block<InPairs, Prefetches, Height, Width>(c, a, b, chain);
    c.into = Into::kAdd;
    a.data += chain * a.col;
    b.data += chain * b.pitch;
    words -= chain;
  } while (words > 0);
}

// One sliver past all the panels, so that the sliver stays in the first cache.
template <bool InPairs, bool Prefetches, int Height, int Width = kWidth>
void sweep(Sums c, Scalars a, Panels b, int64_t vectors, int64_t words) {
  for (; vectors >= Width; vectors -= Width, c.data += kPanelWidth, b.data += b.step) {
    chains<InPairs, Prefetches, Height, Width>(c, a, b, words);
  }
  if constexpr (Width > 1) {
    if (vectors > 0) sweep<InPairs, Prefetches, Height, Width - 1>(c, a, b, vectors, words);
  }
}

// Covers m rows with the tallest blocks that fit.
template <bool InPairs, int Height = kHeight>
void slivers(Sums c, Scalars a, Panels b, int64_t m, int64_t vectors, int64_t words) {
  for (; m >= Height; m -= Height, c.data += Height * c.pitch, a.data += a.step) {
    if (Height == kHeight && a.is_streamed) {
      sweep<false, true, kHeight>(c, a, b, vectors, words);
    } else {
      sweep<InPairs, false, Height>(c, a, b, vectors, words);
    }
  }
  if constexpr (Height > 1) {
    if (m > 0) slivers<InPairs, Height - 1>(c, a, b, m, vectors, words);
  }
}

template <bool Rounds, int Few, int Many>
MSF_INLINE void dot_block(Rows<float> c, Rows<const float> few, Rows<const float> many,
                          int64_t vectors) {
  Vec sum[Few][Many] = {};
  for (int64_t k = 0; k < vectors * kLanes; k += kLanes) {
    Vec shared[Few];
#pragma GCC unroll 4
    for (int i = 0; i < Few; ++i) shared[i] = load(few.data + i * few.pitch + k);
#pragma GCC unroll 4
    for (int j = 0; j < Many; ++j) {
      const float* from = many.data + j * many.pitch + k;
      prefetch(from, Many * many.pitch * sizeof(float));
      const Vec own = Rounds ? rounded(load(from)) : load(from);
#pragma GCC unroll 4
      for (int i = 0; i < Few; ++i) sum[i][j] += shared[i] * own;
    }
  }
#pragma GCC unroll 4
  for (int i = 0; i < Few; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < Many; ++j) c.data[i * c.pitch + j] += sum_lanes(sum[i][j]);
  }
}

template <bool Rounds, int Few, int Many>
void dot_column(Rows<float> c, Rows<const float> few, Rows<const float> many, int64_t rows,
                int64_t vectors) {
  for (; rows >= Few; rows -= Few, c.data += Few * c.pitch, few.data += Few * few.pitch) {
    dot_block<Rounds, Few, Many>(c, few, many, vectors);
  }
  if constexpr (Few > 1) {
    if (rows > 0) dot_column<Rounds, Few - 1, Many>(c, few, many, rows, vectors);
  }
}

template <bool Rounds, int Many>
void dot_columns(Rows<float> c, Rows<const float> few, Rows<const float> many, int64_t few_rows,
                 int64_t rows, int64_t vectors) {
  constexpr int kFew = kRegisters == 32 ? 4 : 3;
  for (; rows >= Many; rows -= Many, c.data += Many, many.data += Many * many.pitch) {
    dot_column<Rounds, kFew, Many>(c, few, many, few_rows, vectors);
  }
  if constexpr (Many > 1) dot_columns<Rounds, 1>(c, few, many, few_rows, rows, vectors);
}

}  // namespace

void matmul(Factors factors, Sums c, Scalars a, Panels b, int64_t m, int64_t vectors,
            int64_t words) {
  with_format(factors, [&](auto format) {
    slivers<format() == Factors::kPairs>(c, a, b, m, vectors, words);
  });
}

void dots(bool rounds, Rows<float> c, Rows<const float> few, Rows<const float> many,
          int64_t few_rows, int64_t many_rows, int64_t vectors) {
  (rounds ? dot_columns<true, kDotRows> : dot_columns<false, kDotRows>)(c, few, many, few_rows,
                                                                        many_rows, vectors);
}

}  // namespace msf::cpu
