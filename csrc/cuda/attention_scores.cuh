// From products to scores: the scale, the bias, and -inf for all that is blocked or past an end.
#pragma once

#include "cuda/attention_tile.cuh"

namespace msf::cuda {

// What one head adds to the kernel's arguments.
struct HeadTerms {
  int64_t bias_offset, mask_offset;
  float scale;
  Band<int> band;
};

MSF_DEVICE HeadTerms terms_of(const Heads& heads, int h) {
  const Attention& p = heads.p;
  return {p.bias.offset(heads.b, h, 0), p.mask.offset(heads.b, h, 0), heads.scale, heads.band};
}

// Where a warp's fragment lies among one head's scores. Either its rows are keys, or its columns
// come from a KeyTile.
template <bool kKeysAreRows, int kRows, int kCols>
struct ScoreWindow {
  using Scores = Fragment<kRows, kCols>;
  static constexpr int kQueries = kKeysAreRows ? kCols : kRows;
  static constexpr int kKeys = kKeysAreRows ? kRows : kCols;

  int queries, keys, first_query, first_key;

  MSF_DEVICE int query(int r, int c) const {
    return first_query + (kKeysAreRows ? Scores::col(c) : Scores::row(r));
  }
  MSF_DEVICE int key(int r, int c) const {
    return first_key + (kKeysAreRows ? Scores::row(r) : Scores::key(c));
  }

  // Calls body(score, its element of the matrix). What a score past an end gets does not matter.
  template <class T, class Body>
  MSF_DEVICE void combine(Scores& scores, const Matrices& m, int64_t offset, Body body) const {
    const T* matrix = m.span.as<T>() + offset;
    if constexpr (kKeysAreRows) {  // A thread's elements lie in different rows of the matrix.
      scores.for_each([&](float& x, int r, int c) {
        const T* row = matrix + min(query(r, c), queries - 1) * m.row;
        body(x, row[min(key(r, c), keys - 1) * int(m.col)]);
      });
    } else {
      constexpr int kRun = Scores::kThreadCols;
      const auto address_bits = reinterpret_cast<uintptr_t>(matrix) | m.row * sizeof(T);
      const bool is_packed =
          address_bits % alignof(Pack<T, kRun>) == 0 && m.col == 1 && first_key + kKeys <= keys;
      const int count = m.col == 1 ? keys - key(0, 0) : 0;
      // A row at a time: the registers have no room for more.
      unrolled<Scores::kThreadRows>([&](int r) {
        if (query(r, 0) >= queries) return;
        const T *row = matrix + query(r, 0) * m.row, *run = row + key(r, 0);
        if (is_packed) {
          const Pack<T, kRun> pack = load_words<kRun>(run);
          unrolled<kRun>([&](int c) { body(scores.at(r, c), pack[c]); });
        } else {
          const T broadcast = *row;
          unrolled<kRun>([&](int c) { body(scores.at(r, c), c < count ? run[c] : broadcast); });
        }
      });
    }
  }

  MSF_DEVICE void block_edges(Scores& scores, const Band<int>& band) const {
    const auto end_key = [&](int i) {
      return i < queries ? min(i + 1 + band.highest, band.keys) : 0;
    };
    if (first_query + kQueries > queries || first_key + kKeys > end_key(first_query)) {
      scores.for_each(
          [&](float& x, int r, int c) { x = key(r, c) < end_key(query(r, c)) ? x : -INFINITY; });
    }
    if (first_key < first_query + kQueries - 1 + band.lowest) {
      scores.for_each([&](float& x, int r, int c) {
        x = key(r, c) < query(r, c) + band.lowest ? -INFINITY : x;
      });
    }
  }
};

template <bool kKeysAreRows, int kRows, int kCols>
MSF_DEVICE void to_scores(Fragment<kRows, kCols>& products, const Attention& p,
                          const HeadTerms& terms, int query, int key) {
  const ScoreWindow<kKeysAreRows, kRows, kCols> window{int(p.queries), int(p.keys), query, key};
  const float scale = terms.scale;
  if (p.bias) {
    with_float_type(p.bias.span.dtype, [&](auto element) {
      using T = decltype(element);
      // Always fused, because beside a huge bias backward must round exactly as forward did.
      window.template combine<T>(products, p.bias, terms.bias_offset,
                                 [&](float& x, T bias) { x = fmaf(x, scale, widen(bias)); });
    });
  } else {
    products.for_each([&](float& x, int, int) { x *= scale; });
  }
  if (p.mask) {
    window.template combine<uint8_t>(
        products, p.mask, terms.mask_offset,
        [](float& x, uint8_t is_blocked) { x = is_blocked ? -INFINITY : x; });
  }
  window.block_edges(products, terms.band);
}

}  // namespace msf::cuda
