// The tiles that attention's forward and backward kernels share.
//
// A tile of scores is held transposed: one row per key, and a panel of queries along the SIMD
// lanes. A softmax then needs no reduction across lanes, and keys and values enter every product as
// broadcast scalars, so they need no packing and the head size no padding.
#pragma once

#include <algorithm>
#include <limits>

#include "core/attention.h"
#include "cpu/matmul.h"
#include "cpu/memory.h"
#include "cpu/range.h"

namespace msf::cpu {

constexpr int kPanel = 64;    // Queries in a tile.
constexpr int kKeyTile = 96;  // Keys in a tile: whole matmul blocks, and whole vectors.
constexpr float kInfinity = std::numeric_limits<float>::infinity();

inline Range overlap(Range a, Range b) {
  const int64_t first = std::max(a.first, b.first);
  return {first, std::max<int64_t>(std::min(a.end(), b.end()) - first, 0)};
}

// None of these queries of a batch item sees any other key.
inline Range keys_seen(const Attention& p, int64_t b, Range queries) {
  const auto band = p.band(b);
  const int64_t first = band.first_key(queries.first);
  return {first, band.end_key(queries.end() - 1) - first};
}

// Calls body(keys) for what each tile has of a range. Tiles lie where they do for any other range,
// so a sum has the same order however tasks share the keys.
template <class Body>
void for_each_key_tile(Range keys, Body body) {
  if (keys.count == 0) return;
  for (int64_t first = keys.first / kKeyTile * kKeyTile; first < keys.end(); first += kKeyTile) {
    body(overlap({first, kKeyTile}, keys));
  }
}

// Throws for a key length or a window that is out of range.
void require_valid_band(const Attention& p);

// Up to kPanel queries of one head.
struct Panel {
  int64_t b, h;
  Range queries;

  int64_t vectors() const { return ceil_div<int64_t>(queries.count, kLanes); }
  Span in(const Matrices& m, int64_t col = 0) const { return m.at(b, h, queries.first, col); }
  Range keys_seen(const Attention& p) const { return cpu::keys_seen(p, b, queries); }
};

// c[m][vectors] = or += a[m][depth] * b[depth][vectors], for float32 tiles. A narrow problem rounds
// copies of both.
void multiply(const Attention& p, Sums c, Scalars a, Rows<const float> b, int64_t m,
              int64_t vectors, int64_t depth);

// to[col][query] = m[query][col], with zeros in the lanes past the last query.
void load_transposed(float* to, const Matrices& m, const Panel& panel, int64_t cols);

// m[query][col] = factor * from[col][query] for a range of columns.
void store_transposed(const Matrices& m, const Panel& panel, Range cols, const float* from,
                      float factor);

// Rows as float32: in place if they are dense float32 already, or else copied into `buffer`.
// `pitch` is their length, or that padded to whole vectors.
const float* dense_rows(Span first, int64_t stride, int64_t rows, int64_t cols, int64_t pitch,
                        Buffer& buffer);

// A tile's keys or values.
inline Scalars key_rows(const Attention& p, const Matrices& m, const Panel& panel, Range keys,
                        Buffer& buffer) {
  const Span first = m.at(panel.b, panel.h / p.group(), keys.first);
  return {dense_rows(first, m.row, keys.count, p.head_size, p.head_size, buffer), p.head_size, 1};
}

// scores[key][query], with the bias added and -infinity where a key is blocked.
// `query_t` is the panel's queries, transposed.
void compute_scores(float* scores, const Attention& p, const Panel& panel, Range keys, Scalars k,
                    const float* query_t);

}  // namespace msf::cpu
