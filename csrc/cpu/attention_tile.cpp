#include "cpu/attention_tile.h"

#include "cpu/attention_decode.h"
#include "cpu/pack.h"
#include "cpu/transpose.h"

namespace msf::cpu {
namespace {

// Calls visit(offset in a tile, values) for each vector of the tile that is m's transpose.
template <class T, class Visit>
void visit_transposed(const T* data, const Matrices& m, int64_t queries, int64_t cols,
                      Visit visit) {
  for (int64_t i = 0; i < queries; i += kLanes) {
    const int64_t rows = std::min<int64_t>(kLanes, queries - i);
    for_each_vector(cols, [&](int64_t j, auto count) {
      Vec v[kLanes];
      for (int r = 0; r < kLanes; ++r) {
        const T* from = data + (i + std::min<int64_t>(r, rows - 1)) * m.row + j * m.col;
        v[r] = r >= rows ? Vec{} : m.col ? load(from, count) : splat(load(from, 1)[0]);
      }
      transpose(v);
      for (int c = 0; c < count; ++c) visit((j + c) * kPanel + i, v[c]);
    });
  }
}

// The same for a mask or bias, which is often one row for all queries.
template <class T, class Visit>
void visit_over_scores(const T* data, const Matrices& m, const Panel& panel, int64_t keys,
                       Visit visit) {
  if (m.row != 0 || m.col == 0) return visit_transposed(data, m, panel.queries.count, keys, visit);
  for_each_vector(keys, [&](int64_t j, auto count) {
    const Vec row = load(data + j, count);
    for (int c = 0; c < count; ++c) {
      if (row[c] == 0) continue;
      for (int64_t i = 0; i < panel.queries.count; i += kLanes) {
        visit((j + c) * kPanel + i, splat(row[c]));
      }
    }
  });
}

void block_outside_band(float* scores, const Panel& panel, Range keys, const Band<int64_t>& band) {
  // Key j of the tile is in the future of the panel's first `future + j` queries, and has left the
  // window of those from `past + j` on.
  const int64_t future = keys.first - band.highest - panel.queries.first;
  const int64_t past = keys.first - band.lowest - panel.queries.first + 1;
  for (int64_t j = std::max<int64_t>(0, 1 - future); j < keys.count; ++j) {
    std::fill_n(scores + j * kPanel, std::min<int64_t>(future + j, kPanel), -kInfinity);
  }
  for (int64_t j = 0; j < std::min(keys.count, panel.queries.count - past); ++j) {
    float* row = scores + j * kPanel;
    std::fill(row + std::max<int64_t>(past + j, 0), row + kPanel, -kInfinity);
  }
}

}  // namespace

void require_valid_band(const Attention& p) {
  for (int64_t b = 0; p.key_lengths && b < p.batch; ++b) {
    if (p.has_valid_length(b)) continue;
    throw std::invalid_argument("key_lengths must be in [0, " + std::to_string(p.keys) + "], not " +
                                std::to_string(p.given_length(b)));
  }
  if (!p.window) return;
  require(*p.window > 0, "window", "must be at least 1");
  require(*p.causal != kNotCausal, "window", "needs causal");
}

void multiply(const Attention& p, Sums c, Scalars a, Rows<const float> b, int64_t m,
              int64_t vectors, int64_t depth) {
  if (!p.is_narrow) return matmul(Factors::kFloat32, c, a, {b.data, b.pitch}, m, vectors, depth);
  static thread_local Buffer a_buffer, b_buffer;
  const auto floats = [](const float* data) { return Span{const_cast<float*>(data), DType::F32}; };
  const Factors factors = narrow_factors();
  const Scalars slivers = pack_slivers(factors, {floats(a.data), m, depth, a.row, a.col}, a_buffer);
  const Panels panels =
      pack_panels(factors, {floats(b.data), vectors * kLanes, depth, 1, b.pitch}, b_buffer);
  matmul(factors, c, slivers, panels, m, vectors, words_for(factors, depth));
}

void load_transposed(float* to, const Matrices& m, const Panel& panel, int64_t cols) {
  with_floats(panel.in(m), [&](const auto* data) {
    visit_transposed(data, m, panel.queries.count, cols,
                     [&](int64_t at, Vec v) { store(to + at, v); });
  });
}

void store_transposed(const Matrices& m, const Panel& panel, Range cols, const float* from,
                      float factor) {
  with_floats(panel.in(m, cols.first), [&](auto* data) {
    for (int64_t i = 0; i < panel.queries.count; i += kLanes) {
      const int64_t rows = std::min<int64_t>(kLanes, panel.queries.count - i);
      for_each_vector(cols.count, [&](int64_t j, auto count) {
        Vec v[kLanes];
        for (int c = 0; c < kLanes; ++c) {
          v[c] = c < count ? load(from + (j + c) * kPanel + i) * factor : Vec{};
        }
        transpose(v);
        for (int r = 0; r < rows; ++r) store(data + (i + r) * m.row + j, v[r], count);
      });
    }
  });
}

const float* dense_rows(Span first, int64_t stride, int64_t rows, int64_t cols, int64_t pitch,
                        Buffer& buffer) {
  if (first.dtype == DType::F32 && stride == cols && pitch == cols) return first.as<float>();
  // The last vector of a row may spill zeros into the next row, which is written after it.
  float* to = buffer.reserve(rows * pitch + kLanes);
  with_floats(first, [&](const auto* from) {
    for (int64_t i = 0; i < rows; ++i) {
      for_each_vector(cols, [&](int64_t j, auto count) {
        store(to + i * pitch + j, load(from + i * stride + j, count));
      });
    }
  });
  return to;
}

void compute_scores(float* scores, const Attention& p, const Panel& panel, Range keys, Scalars k,
                    const float* query_t) {
  if (p.is_decoding()) {
    // Backward must round each score as forward did, or a large one would get a wrong weight.
    std::fill_n(scores, keys.count * kPanel, 0.0f);
    decoding_products({scores, 1, kPanel}, p, panel.b, {panel.h, 1}, keys);
  } else {
    multiply(p, {Into::kOverwrite, scores, kPanel, p.scale()}, k, {query_t, kPanel}, keys.count,
             panel.vectors(), p.head_size);
  }
  if (p.bias) {
    with_floats(panel.in(p.bias, keys.first), [&](const auto* bias) {
      visit_over_scores(bias, p.bias, panel, keys.count,
                        [&](int64_t at, Vec v) { store(scores + at, load(scores + at) + v); });
    });
  }
  if (p.mask) {
    const bool* mask = panel.in(p.mask, keys.first).as<bool>();
    visit_over_scores(mask, p.mask, panel, keys.count, [&](int64_t at, Vec blocked) {
      store(scores + at, blocked != 0.0f ? splat(-kInfinity) : load(scores + at));
    });
  }
  block_outside_band(scores, panel, keys, p.band(panel.b));
}

}  // namespace msf::cpu
