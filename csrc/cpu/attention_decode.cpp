// Decoding waits for memory, so keys and values are read once and as they lie, with the head size
// along the SIMD lanes. A task takes one part of a key head's keys, for all the queries that share
// that head. Over its keys, part n leaves each of them
//
//   m_n = max(s)     l_n = sum(exp(s - m_n))     o_n = sum(exp(s - m_n) v)
//
// and then out = sum(f_n o_n) / sum(f_n l_n), with f_n = exp(m_n - max(m)).
#include "cpu/attention_decode.h"

#include <array>

#include "cpu/attention_tile.h"
#include "cpu/pool.h"

namespace msf::cpu {
namespace {

constexpr int64_t kKeysPerPart = 512;
constexpr int64_t kProductsPerThread = 1 << 17;  // Fewer are done before a thread has woken.
// Finite, or a row with no key would make a NaN of inf - inf.
constexpr float kNoScore = std::numeric_limits<float>::lowest();

MSF_INLINE Vec as_factor(Vec v, bool is_narrow) { return is_narrow ? rounded(v) : v; }

// N rows of keys or values, `apart` from each other.
template <class T, int N, bool kIsNarrow>
struct Bundle {
  static constexpr int kSize = N;
  const T* data;
  int64_t stride, first, apart, bytes_ahead;

  MSF_INLINE int64_t key(int n) const { return first + n * apart; }

  template <class Count>
  MSF_INLINE std::array<Vec, N> columns(int64_t d, Count count) const {
    std::array<Vec, N> vectors;
#pragma GCC unroll 4
    for (int n = 0; n < N; ++n) {
      const T* from = data + key(n) * stride + d;
      prefetch(from, bytes_ahead);
      vectors[n] = as_factor(load(from, count), kIsNarrow);
    }
    return vectors;
  }
};

// Calls body(bundle) until it has had all the keys, which count from 0 there. A core gets more
// from memory in several streams than in one, so a bundle has a key from each quarter.
template <class Body>
MSF_INLINE void for_each_bundle(const Attention& p, const Matrices& m, int64_t b, int64_t h,
                                Range keys, Body body) {
  with_floats(m.at(b, h / p.group(), keys.first), [&](auto* data) {
    using T = std::remove_pointer_t<decltype(data)>;
    const int64_t quarter = keys.count / 4, stride = m.row;
    const int64_t ahead = ceil_div<int64_t>(2048, p.head_size * sizeof(T)) * stride * sizeof(T);
    const auto walk = [&](auto is_narrow) {
      constexpr bool kIsNarrow = decltype(is_narrow)::value;
      for (int64_t j = 0; j < quarter; ++j) {
        body(Bundle<T, 4, kIsNarrow>{data, stride, j, quarter, ahead});
      }
      for (int64_t j = 4 * quarter; j < keys.count; ++j) {
        body(Bundle<T, 1, kIsNarrow>{data, stride, j, 0, ahead});
      }
    };
    p.is_narrow ? walk(std::true_type()) : walk(std::false_type());
  });
}

// What parts leave for their rows, one after the other: o in whole vectors, and then m and l.
struct Partials {
  float* data;
  int64_t width;

  static int64_t pitch(int64_t width) { return width + kCacheLine; }
  Partials from(int64_t row) const { return {out(row), width}; }
  float* out(int64_t row) const { return data + row * pitch(width); }
  float& largest(int64_t row) const { return out(row)[width]; }
  float& sum(int64_t row) const { return out(row)[width + 1]; }
};

// Adds the bias to one query's products, and blocks what it does not see, up to a whole vector.
void to_scores(float* row, const Attention& p, int64_t b, int64_t h, int64_t i, Range keys) {
  if (p.bias) {
    const Span bias = p.bias.at(b, h, i, keys.first);
    for_each_vector(keys.count, [&](int64_t j, auto count) {
      const Vec added = p.bias.col ? load(bias, j, count) : splat(load(bias, 0, 1)[0]);
      store(row + j, load(row + j, count) + added);
    });
  }
  if (p.mask) {
    const bool* mask = p.mask.at(b, h, i, keys.first).as<bool>();
    for_each_vector(keys.count, [&](int64_t j, auto count) {
      const Vec blocked = p.mask.col ? load(mask + j, count) : splat(load(mask, 1)[0]);
      store(row + j, blocked != 0.0f ? splat(-kInfinity) : load(row + j, count));
    });
  }
  const Range seen = overlap(keys, keys_seen(p, b, {i, 1}));
  const int64_t first = std::min(seen.first - keys.first, keys.count);
  std::fill_n(row, first, -kInfinity);
  std::fill(row + first + seen.count, row + pad_to_lanes(keys.count), -kInfinity);
}

void to_weights(float* row, int64_t keys, bool is_narrow, float& largest, float& sum) {
  Vec top = splat(kNoScore), total = {};
  for (int64_t j = 0; j < keys; j += kLanes) top = max(load(row + j), top);
  float highest = top[0];
  for (int lane = 1; lane < kLanes; ++lane) highest = std::max<float>(highest, top[lane]);
  for (int64_t j = 0; j < keys; j += kLanes) {
    const Vec weight = exp_nonpositive(load(row + j) - highest);
    store(row + j, as_factor(weight, is_narrow));
    total += weight;
  }
  largest = highest, sum = sum_lanes(total);
}

void attend_part(const Partials to, const Attention& p, int64_t b, Range heads, int64_t part) {
  const Range keys = overlap(piece(part, kKeysPerPart, p.keys), keys_seen(p, b, {0, p.queries}));
  const int64_t rows = heads.count * p.queries, pitch = pad_to_lanes(keys.count);
  std::fill(to.out(0), to.out(rows), 0.0f);
  for (int64_t r = 0; r < rows; ++r) to.largest(r) = kNoScore;
  if (keys.count == 0) return;

  static thread_local Buffer buffer;
  float* const weights = buffer.reserve(rows * pitch);
  decoding_products({weights, pitch, 1}, p, b, heads, keys);
  for (int64_t r = 0; r < rows; ++r) {
    to_scores(weights + r * pitch, p, b, heads.first + r / p.queries, r % p.queries, keys);
    to_weights(weights + r * pitch, keys.count, p.is_narrow, to.largest(r), to.sum(r));
  }
  for_each_bundle(p, p.v, b, heads.first, keys, [=, size = p.head_size](const auto bundle) {
    constexpr int kSize = decltype(bundle)::kSize;
    for (int64_t r = 0; r < rows; ++r) {
      Vec own[kSize];
#pragma GCC unroll 4
      for (int n = 0; n < kSize; ++n) own[n] = splat(weights[r * pitch + bundle.key(n)]);
      float* const out = to.out(r);
      for_each_vector(size, [&](int64_t d, auto count) {
        const auto values = bundle.columns(d, count);
        Vec sum = load(out + d);
#pragma GCC unroll 4
        for (int n = 0; n < kSize; ++n) sum += own[n] * values[n];
        store(out + d, sum);
      });
    }
  });
}

// Adds the parts to the first one, in order, and stores the results.
void merge(const Partials all, int64_t parts, const Attention& p, int64_t b, Range heads) {
  const int64_t rows = heads.count * p.queries;
  for (int64_t r = 0; r < rows; ++r) {
    float largest = kNoScore, sum = 0, *const out = all.out(r);
    for (int64_t n = 0; n < parts; ++n) largest = std::max(largest, all.largest(n * rows + r));
    for (int64_t n = 0; n < parts; ++n) {
      const int64_t own = n * rows + r;
      const Vec fade = exp_nonpositive(splat(all.largest(own) - largest));
      sum += fade[0] * all.sum(own);
      for (int64_t d = 0; d < all.width; d += kLanes) {
        store(out + d, load(all.out(own) + d) * fade + (n ? load(out + d) : Vec{}));
      }
    }
    const int64_t h = heads.first + r / p.queries, i = r % p.queries;
    const float norm = sum == 0 ? 0 : 1 / sum;
    p.row_max(b, h)[i] = largest, p.row_norm(b, h)[i] = norm;
    for_each_vector(p.head_size, [&](int64_t d, auto count) {
      store(p.out.at(b, h, i), d, sum == 0 ? Vec{} : load(out + d) * norm, count);
    });
  }
}

}  // namespace

void decoding_products(Products to, const Attention& p, int64_t b, Range heads, Range keys) {
  static thread_local Buffer buffer;
  const int64_t rows = heads.count * p.queries, size = p.head_size, width = pad_to_lanes(size);
  float* const queries = buffer.reserve(rows * width);
  for (int64_t r = 0; r < rows; ++r) {
    const Span query = p.q.at(b, heads.first + r / p.queries, r % p.queries);
    for_each_vector(size, [&](int64_t d, auto count) {
      store(queries + r * width + d, as_factor(load(query, d, count), p.is_narrow));
    });
  }
  for_each_bundle(p, p.k, b, heads.first, keys, [=, scale = p.scale()](const auto bundle) {
    constexpr int kSize = decltype(bundle)::kSize;
    for (int64_t r = 0; r < rows; ++r) {
      Vec sums[kSize] = {};
      for_each_vector(size, [&](int64_t d, auto count) {
        const auto columns = bundle.columns(d, count);
        const Vec query = load(queries + r * width + d);
#pragma GCC unroll 4
        for (int n = 0; n < kSize; ++n) sums[n] += query * columns[n];
      });
#pragma GCC unroll 4
      for (int n = 0; n < kSize; ++n) {
        to.data[r * to.row + bundle.key(n) * to.key] = sum_lanes(sums[n]) * scale;
      }
    }
  });
}

void decode(const Attention& p) {
  const int64_t key_heads = p.batch * p.kv_heads, parts = ceil_div(p.keys, kKeysPerPart);
  const int64_t rows = p.group() * p.queries, width = pad_to_lanes(p.head_size);
  const int64_t floats = rows * Partials::pitch(width);
  const auto sharing = [&](int64_t head) {
    return Range{head % p.kv_heads * p.group(), p.group()};
  };
  const auto threads_for = [&](int64_t terms) {
    return 1 + key_heads * rows * width / ceil_div(kProductsPerThread, terms);
  };
  count_decoded_parts(parts);
  if (parts == 1) {
    return parallel_for(key_heads, threads_for(p.keys), [&](int64_t head) {
      static thread_local Buffer buffer;
      const Partials own{buffer.reserve(floats), width};
      attend_part(own, p, head / p.kv_heads, sharing(head), 0);
      merge(own, 1, p, head / p.kv_heads, sharing(head));
    });
  }
  Buffer buffer;
  const Partials all{buffer.reserve(key_heads * parts * floats), width};
  parallel_for(key_heads * parts, threads_for(p.keys), [&](int64_t task) {
    const int64_t head = task / parts;
    attend_part(all.from(task * rows), p, head / p.kv_heads, sharing(head), task % parts);
  });
  parallel_for(key_heads, threads_for(parts), [&](int64_t head) {
    merge(all.from(head * parts * rows), parts, p, head / p.kv_heads, sharing(head));
  });
}

}  // namespace msf::cpu
