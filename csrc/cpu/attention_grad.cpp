// Attention backward. With P the softmax weights, recomputed tile by tile from the saved stats:
//
//   dS = P * (dO V^T - rowsum(dO * O))     dV = P^T dO     dQ = scale dS K     dK = scale dS^T Q
//
// and the bias gets dS. One task owns each output, so nothing is accumulated across threads.
#include "core/entry_point.h"
#include "cpu/attention_tile.h"
#include "cpu/pool.h"

namespace msf::cpu {
namespace {

// Recomputes P and dS for one panel of queries, a tile of keys at a time.
class ScoreGrads {
 public:
  float *weights, *grads;  // P and dS of the last tile, as [key][query].
  Scalars k;               // Its keys.

  void start(const Attention& p, const Matrices& dout, const Panel& panel) {
    const int64_t floats = p.head_size * kPanel;
    query_t_ = queries_.reserve(floats);
    dout_t_ = douts_.reserve(floats);
    weights = weight_tile_.reserve(kKeyTile * kPanel);
    grads = grad_tile_.reserve(kKeyTile * kPanel);

    float* out_t = query_t_;  // Borrowed until the queries arrive.
    load_transposed(out_t, p.out, panel, p.head_size);
    load_transposed(dout_t_, dout, panel, p.head_size);
    const float* row_max = p.row_max(panel.b, panel.h) + panel.queries.first;
    const float* row_norm = p.row_norm(panel.b, panel.h) + panel.queries.first;
    for_each_vector(panel.queries.count, [&](int64_t i, auto count) {
      Vec dot = {};
      for (int64_t at = i; at < floats; at += kPanel) {
        const Vec incoming = load(dout_t_ + at);  // As the product with V will see it.
        dot += load(out_t + at) * (p.is_narrow ? rounded(incoming) : incoming);
      }
      rows_[i / kLanes] = {load(row_max + i, count), load(row_norm + i, count), dot};
    });
    load_transposed(query_t_, p.q, panel, p.head_size);
  }

  void compute(const Attention& p, const Panel& panel, Range keys) {
    k = key_rows(p, p.k, panel, keys, keys_);
    compute_scores(weights, p, panel, keys, k, query_t_);
    multiply(p, {Into::kOverwrite, grads, kPanel}, key_rows(p, p.v, panel, keys, values_),
             {dout_t_, kPanel}, keys.count, panel.vectors(), p.head_size);
    float *const p_tile = weights, *const ds_tile = grads;
    for (int64_t i = 0; i < panel.queries.count; i += kLanes) {
      const RowStats row = rows_[i / kLanes];
      for (int64_t at = i; at < keys.count * kPanel; at += kPanel) {
        // A norm of 0 marks a row with no key, or a lane past the last query.
        const Vec weight = exp_nonpositive(load(p_tile + at) - row.largest) * row.norm;
        const Vec grad = weight * (load(ds_tile + at) - row.dot);
        store(p_tile + at, weight);
        store(ds_tile + at, row.norm == 0.0f ? Vec{} : grad);
      }
    }
  }

 private:
  struct RowStats {
    Vec largest, norm, dot;
  };
  RowStats rows_[kPanel / kLanes];
  float *query_t_, *dout_t_;
  Buffer queries_, douts_, keys_, values_, weight_tile_, grad_tile_;
};

thread_local ScoreGrads score_grads;

// float32 sums of dK and dV for a range of keys.
struct KeySums {
  Range keys;
  int64_t pitch;
  float *dk, *dv;
};

// Takes one panel past the keys. It adds to `sums` if there are any, and writes dQ if asked.
void sweep(const AttentionGrad& p, const Panel& panel, const KeySums* sums, bool write_dq) {
  const Range range = sums ? sums->keys : Range{0, p.keys};
  const Range seen = overlap(range, panel.keys_seen(p));
  if (seen.count == 0 && !write_dq) return;

  static thread_local Buffer dq_buffer, q_buffer, dout_buffer;
  ScoreGrads& tile = score_grads;
  tile.start(p, p.dout, panel);
  float* dq_t = dq_buffer.zeros(p.head_size * kPanel);
  const int64_t n = panel.queries.count, pitch = pad_to_lanes(p.head_size);
  const float *q = nullptr, *dout = nullptr;
  if (sums) {
    q = dense_rows(panel.in(p.q), p.q.row, n, p.head_size, pitch, q_buffer);
    dout = dense_rows(panel.in(p.dout), p.dout.row, n, p.head_size, pitch, dout_buffer);
  }

  for_each_key_tile(seen, [&](Range keys) {
    tile.compute(p, panel, keys);
    if (sums) {
      const int64_t at = (keys.first - range.first) * pitch;
      multiply(p, {Into::kAdd, sums->dv + at, pitch}, {tile.weights, kPanel, 1}, {dout, pitch},
               keys.count, pitch / kLanes, n);
      multiply(p, {Into::kAdd, sums->dk + at, pitch}, {tile.grads, kPanel, 1}, {q, pitch},
               keys.count, pitch / kLanes, n);
    }
    if (write_dq) {
      multiply(p, {Into::kAdd, dq_t, kPanel}, tile.k.transposed(), {tile.grads, kPanel},
               p.head_size, panel.vectors(), keys.count);
    }
  });
  if (write_dq) store_transposed(p.dq, panel, {0, p.head_size}, dq_t, p.scale());
}

// dK and dV for some keys of one key head, from every query that shares it.
void key_grads(const AttentionGrad& p, int64_t b, int64_t kv_head, Range keys, bool write_dq) {
  static thread_local Buffer dk_buffer, dv_buffer;
  const int64_t pitch = pad_to_lanes(p.head_size), floats = keys.count * pitch;
  const KeySums sums{keys, pitch, dk_buffer.zeros(floats), dv_buffer.zeros(floats)};
  for (int64_t h = kv_head * p.group(); h < (kv_head + 1) * p.group(); ++h) {
    for (int64_t n = 0; n * kPanel < p.queries; ++n) {
      sweep(p, {b, h, piece(n, kPanel, p.queries)}, &sums, write_dq);
    }
  }
  const float scale = p.scale();
  for (int64_t j = 0; j < keys.count; ++j) {
    const Span dk = p.dk.at(b, kv_head, keys.first + j), dv = p.dv.at(b, kv_head, keys.first + j);
    for_each_vector(p.head_size, [&](int64_t d, auto count) {
      store(dk, d, load(sums.dk + j * pitch + d) * scale, count);
      store(dv, d, load(sums.dv + j * pitch + d), count);
    });
  }
}

// One task per key head costs five products a tile. Separate tasks for dQ and for dK and dV cost
// seven, but keep every thread busy. Both add in the same order, and so give the same bits.
bool one_task_per_head_is_faster(int64_t key_heads) {
  const int64_t threads = thread_count();
  return 5 * ceil_div(key_heads, threads) * threads <= 7 * key_heads;
}

void backward(const AttentionGrad& p) {
  require_valid_band(p);
  if (p.queries == 0 && p.keys == 0) return;
  const int64_t key_heads = p.batch * p.kv_heads;
  if (one_task_per_head_is_faster(key_heads)) {
    return parallel_for(key_heads, [&](int64_t head) {
      key_grads(p, head / p.kv_heads, head % p.kv_heads, {0, p.keys}, true);
    });
  }
  constexpr int64_t kKeysPerTask = 4 * kKeyTile;
  const int64_t blocks = ceil_div(p.keys, kKeysPerTask), key_tasks = key_heads * blocks;
  const int64_t panels = ceil_div<int64_t>(p.queries, kPanel);
  parallel_for(key_tasks + p.batch * p.heads * panels, [&](int64_t task) {
    if (task < key_tasks) {
      const int64_t head = task / blocks;
      const Range keys = piece(task % blocks, kKeysPerTask, p.keys);
      key_grads(p, head / p.kv_heads, head % p.kv_heads, keys, false);
    } else {
      const int64_t head = (task - key_tasks) / panels;
      const Range queries = piece((task - key_tasks) % panels, kPanel, p.queries);
      sweep(p, {head / p.heads, head % p.heads, queries}, nullptr, true);
    }
  });
}

// Along each axis a task of the bias gradient owns one index, or sums over all if it is broadcast.
struct BiasAxis {
  int64_t extent;
  bool broadcast;

  int64_t tasks() const { return broadcast ? 1 : extent; }
  Range take(int64_t& task) const {
    const int64_t own = task % tasks();
    task /= tasks();
    return broadcast ? Range{0, extent} : Range{own, 1};
  }
};

void bias_grad_tile(const AttentionBiasGrad& p, Range batches, Range heads, Range panels,
                    Range keys) {
  static thread_local Buffer buffer;
  float* sum = buffer.zeros(kKeyTile * kPanel);
  ScoreGrads& tile = score_grads;
  for (int64_t b = batches.first; b < batches.end(); ++b) {
    for (int64_t h = heads.first; h < heads.end(); ++h) {
      for (int64_t n = panels.first; n < panels.end(); ++n) {
        const Panel panel{b, h, piece(n, kPanel, p.queries)};
        const Range seen = overlap(keys, panel.keys_seen(p));
        if (seen.count == 0) continue;
        tile.start(p, p.dout, panel);
        tile.compute(p, panel, seen);
        float* to = sum + (seen.first - keys.first) * kPanel;
        for (int64_t row = 0; row < seen.count * kPanel; row += kPanel) {
          for_each_vector(panel.queries.count, [&](int64_t i, auto) {
            store(to + row + i, load(to + row + i) + load(tile.grads + row + i));
          });
        }
      }
    }
  }
  const Panel own{batches.first, heads.first, piece(panels.first, kPanel, p.queries)};
  if (p.dbias.row != 0) return store_transposed(p.dbias, own, keys, sum, 1);
  for (int64_t j = 0; j < keys.count; ++j) {
    Vec over_queries = {};
    for (int i = 0; i < kPanel; i += kLanes) over_queries += load(sum + j * kPanel + i);
    store(own.in(p.dbias, keys.first), j, splat(sum_lanes(over_queries)), 1);
  }
}

void bias_backward(const AttentionBiasGrad& p) {
  require_valid_band(p);
  if (p.bias_numel == 0) return;
  // A softmax does not see what is added to a whole row.
  if (p.bias.col == 0 || p.batch == 0 || p.queries == 0) {
    std::memset(p.dbias.span.data, 0, p.bias_numel * size_of(p.dbias.span.dtype));
    return;
  }
  const BiasAxis batch{p.batch, p.bias.batch == 0}, head{p.heads, p.bias.head == 0};
  const BiasAxis panel{ceil_div<int64_t>(p.queries, kPanel), p.bias.row == 0};
  const BiasAxis key_tile{ceil_div<int64_t>(p.keys, kKeyTile), false};
  parallel_for(batch.tasks() * head.tasks() * panel.tasks() * key_tile.tasks(), [&](int64_t task) {
    const Range keys = piece(key_tile.take(task).first, kKeyTile, p.keys);
    const Range panels = panel.take(task), heads = head.take(task), batches = batch.take(task);
    bias_grad_tile(p, batches, heads, panels, keys);
  });
}

}  // namespace
}  // namespace msf::cpu

void msf::backend::run(const AttentionGrad& p, void*) { cpu::backward(p); }
void msf::backend::run(const AttentionBiasGrad& p, void*) { cpu::bias_backward(p); }

int64_t msf::backend::attention_grad_workspace(int64_t) { return 0; }

MSF_ATTENTION_ENTRY_POINTS(AttentionGrad)
MSF_ATTENTION_ENTRY_POINTS(AttentionBiasGrad)
MSF_ENTRY_POINT(RangedAttentionGrad)
MSF_ENTRY_POINT(RangedAttentionBiasGrad)
MSF_ENTRY_POINT(NarrowAttentionGrad)
MSF_ENTRY_POINT(NarrowAttentionBiasGrad)
