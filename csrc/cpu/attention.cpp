// Attention forward: each task takes one panel of queries past the keys, with an online softmax.
#include "core/entry_point.h"
#include "cpu/attention_decode.h"
#include "cpu/attention_tile.h"
#include "cpu/pool.h"

namespace msf::cpu {
namespace {

// The running softmax of one vector of queries. Its pointers address that vector in a tile.
struct OnlineSoftmax {
  // Starting from a finite maximum spares a row with no key yet the NaN of inf - inf.
  Vec largest = splat(std::numeric_limits<float>::lowest()), sum = {};

  // Turns scores into weights, and rescales what earlier tiles left in `out_t` to match them.
  void absorb(float* scores, int64_t keys, float* out_t, int64_t head_size) {
    Vec even = largest, odd = largest;
    for (int64_t j = 0; j < keys; j += 2) {
      even = max(load(scores + j * kPanel), even);
      odd = max(load(scores + std::min(j + 1, keys - 1) * kPanel), odd);
    }
    const Vec top = max(even, odd), fade = exp_nonpositive(largest - top);
    Vec added = {};
    for (int64_t j = 0; j < keys; ++j) {
      const Vec weight = exp_nonpositive(load(scores + j * kPanel) - top);
      store(scores + j * kPanel, weight);
      added += weight;
    }
    largest = top;
    sum = sum * fade + added;
    for (int64_t d = 0; d < head_size; ++d) {
      store(out_t + d * kPanel, load(out_t + d * kPanel) * fade);
    }
  }

  void finish(float* out_t, int64_t head_size, float* row_max, float* row_norm, int count) const {
    const Vec norm = sum == 0.0f ? Vec{} : 1.0f / sum;
    for (int64_t d = 0; d < head_size; ++d) {
      store(out_t + d * kPanel, sum == 0.0f ? Vec{} : load(out_t + d * kPanel) * norm);
    }
    store(row_max, largest, count);
    store(row_norm, norm, count);
  }
};

void attend(const Attention& p, const Panel& panel) {
  static thread_local Buffer queries, outputs, keys_buffer, values_buffer, tile;
  float* query_t = queries.reserve(p.head_size * kPanel);
  float* out_t = outputs.zeros(p.head_size * kPanel);
  float* scores = tile.reserve(kKeyTile * kPanel);
  load_transposed(query_t, p.q, panel, p.head_size);

  OnlineSoftmax softmax[kPanel / kLanes];
  for_each_key_tile(panel.keys_seen(p), [&](Range keys) {
    compute_scores(scores, p, panel, keys, key_rows(p, p.k, panel, keys, keys_buffer), query_t);
    for (int64_t i = 0; i < panel.queries.count; i += kLanes) {
      softmax[i / kLanes].absorb(scores + i, keys.count, out_t + i, p.head_size);
    }
    const Scalars v = key_rows(p, p.v, panel, keys, values_buffer);
    multiply(p, {Into::kAdd, out_t, kPanel}, v.transposed(), {scores, kPanel}, p.head_size,
             panel.vectors(), keys.count);
  });

  float* row_max = p.row_max(panel.b, panel.h) + panel.queries.first;
  float* row_norm = p.row_norm(panel.b, panel.h) + panel.queries.first;
  for_each_vector(panel.queries.count, [&](int64_t i, auto count) {
    softmax[i / kLanes].finish(out_t + i, p.head_size, row_max + i, row_norm + i, count);
  });
  store_transposed(p.out, panel, {0, p.head_size}, out_t, 1);
}

}  // namespace
}  // namespace msf::cpu

void msf::backend::run(const Attention& p, void*) {
  cpu::require_valid_band(p);
  if (p.is_decoding()) return cpu::decode(p);
  const int64_t panels = ceil_div<int64_t>(p.queries, cpu::kPanel);
  cpu::parallel_for(p.batch * p.heads * panels, [&](int64_t task) {
    // Last panel first: under a causal mask it has the most work.
    const int64_t head = task / panels, panel = panels - 1 - task % panels;
    cpu::attend(p, {head / p.heads, head % p.heads, cpu::piece(panel, cpu::kPanel, p.queries)});
  });
}

int64_t msf::backend::attention_workspace(int64_t, int64_t) { return 0; }

MSF_ATTENTION_ENTRY_POINTS(Attention)
MSF_ENTRY_POINT(RangedAttention)
MSF_ENTRY_POINT(NarrowAttention)
