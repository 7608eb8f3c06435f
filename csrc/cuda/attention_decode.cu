// Attention forward for a few queries against many keys, which waits for memory. A block takes one
// part of a key head's keys, for up to kRows of the queries that share that head. Within it, a team
// of neighbouring lanes reads a key and its value straight into registers.
//
// Over its keys a team, a warp and a part each have
//
//   m_n = max(s)     l_n = sum(exp(s - m_n))     o_n = sum(exp(s - m_n) v)
//
// and with f_n = exp(m_n - max(m)) they merge in a fixed order, as sum(f_n l_n) and sum(f_n o_n).
#include <cfloat>

#include "cuda/attention_tile.cuh"

namespace msf::cuda {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / kWarp, kLargestHead = 128;
constexpr int kRows = 8;  // A row is one query of one head.
constexpr int kKeys = 4;  // That a team has in flight.
// Keys are split until the blocks fill a large card, or a part would be too short to pay.
constexpr int kMostBlocks = 1024, kMostParts = 128, kLeastKeysPerPart = 256;

struct Split {
  int row_groups, parts, keys_per_part;
  float* partials;  // [batch][head][query][part][head size + 2], if there are several parts.
};

// One column of a row's o, with its m and l. In memory those two follow the columns.
struct Partial {
  float out = 0, largest = -FLT_MAX, sum = 0;  // Finite, or -inf - -inf would make a NaN.

  MSF_DEVICE Partial(const float* parts, int count, int size, int col) {
    const int pitch = size + 2;
    for (int n = 0; n < count; ++n) largest = fmaxf(largest, parts[n * pitch + size]);
    for (int n = 0; n < count; ++n) {
      const float *part = parts + n * pitch, fade = exp_below(part[size], largest);
      out = fmaf(fade, part[col], out), sum = fmaf(fade, part[size + 1], sum);
    }
  }

  MSF_DEVICE void leave(float* part, int size, int col) const {
    part[col] = out;
    if (col == 0) part[size] = largest, part[size + 1] = sum;
  }

  MSF_DEVICE void finish(const Attention& p, int b, int h, int i, int col) const {
    const float norm = sum == 0 ? 0 : 1 / sum;
    store(p.out.span, p.out.offset(b, h, i, col), Floats<1>{{sum == 0 ? 0 : out * norm}});
    if (col == 0) p.row_max(b, h)[i] = largest, p.row_norm(b, h)[i] = norm;
  }
};

// One row's running softmax over the keys of a team, and a lane's columns of its result.
template <int kCols>
struct RunningRow {
  Floats<kCols> out{};
  float largest = -FLT_MAX, sum = 0;

  MSF_DEVICE void raise_to(float top) {
    const float fade = exp_below(largest, top);
    largest = top, sum *= fade;
    unrolled<kCols>([&](int c) { out[c] *= fade; });
  }

  MSF_DEVICE void absorb(float score, const Floats<kCols> value) {
    const float weight = exp_below(score, largest);
    sum += weight;
    unrolled<kCols>([&](int c) { out[c] = fmaf(weight, value[c], out[c]); });
  }

  MSF_DEVICE void merge_teams(int team_size) {
#pragma unroll 1
    for (int other = team_size; other < kWarp; other *= 2) {
      raise_to(fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, other)));
      sum += __shfl_xor_sync(kAllLanes, sum, other);
      unrolled<kCols>([&](int c) { out[c] += __shfl_xor_sync(kAllLanes, out[c], other); });
    }
  }
};

// What all threads need to know of a row.
struct alignas(16) RowTerms {
  float query[kLargestHead];
  int64_t bias_offset, mask_offset;
  int first_key, end_key;

  MSF_DEVICE float score(const Attention& p, float product, float scale, int key) const {
    if (key < first_key || key >= end_key) return -INFINITY;
    if (p.mask && p.mask.span.as<uint8_t>()[mask_offset + key * p.mask.col]) return -INFINITY;
    if (!p.bias) return product * scale;
    return fmaf(product, scale, load<1>(p.bias.span, bias_offset + key * p.bias.col)[0]);
  }
};

struct Memory {
  RowTerms rows[kRows];
  float of_warps[kRows][kWarps * (kLargestHead + 2)];
};

// A lane's columns of a key or a value. Those from `count` on are not read, and are zeros.
template <int kCols, int kWidth, class T>
MSF_DEVICE Pack<T, kCols> load_columns(const T* from, int count) {
  Pack<T, kCols> pack{};
  if constexpr (kWidth == kCols) {
    if (count > 0) pack = load_words<kCols>(from);
  } else {
    unrolled<kCols>([&](int c) {
      if (c < count) pack[c] = from[c];
    });
  }
  return pack;
}

template <class Packing>
__global__ void __launch_bounds__(kThreads, 2) decode_kernel(const Attention p, const Split split) {
  using T = typename Packing::Element;
  constexpr int kWidth = Packing::kWidth, kCols = kWidth > 1 ? kWidth : kLargestHead / kWarp;
  // Blocks that read the same keys are neighbours, so that the cache serves all but one.
  const int first_row = blockIdx.x % split.row_groups * kRows;
  const int part = blockIdx.x / split.row_groups % split.parts;
  const int head = blockIdx.x / split.row_groups / split.parts, kv_head = head % int(p.kv_heads);
  const Heads heads{p, head / int(p.kv_heads)};
  const int size = p.head_size, rows = min(kRows, heads.group * heads.queries - first_row);
  const int first_key = max(part * split.keys_per_part, heads.band.first_key(0));
  const int end_key = min((part + 1) * split.keys_per_part, heads.end_key(heads.queries));
  const auto head_of = [&](int r) {
    return kv_head * heads.group + (first_row + r) / heads.queries;
  };
  const auto query_of = [&](int r) { return (first_row + r) % heads.queries; };
  const int own = threadIdx.x;
  auto& memory = shared<Memory>();

  static_assert(kThreads == kLargestHead);
  for (int r = 0; r < rows; ++r) {
    const int h = head_of(r), i = query_of(r);
    RowTerms& row = memory.rows[r];
    row.query[own] = own < size ? widen(p.q.span.as<T>()[p.q.offset(heads.b, h, i, own)]) : 0;
    if (own > 0) continue;
    row.bias_offset = p.bias.offset(heads.b, h, i), row.mask_offset = p.mask.offset(heads.b, h, i);
    row.first_key = heads.band.first_key(i), row.end_key = min(heads.band.end_key(i), end_key);
  }
  __syncthreads();

  int team_size = 1;
  while (team_size * kCols < size) team_size *= 2;
  const int teams = kThreads / team_size, col = own % team_size * kCols;
  RunningRow<kCols> running[kRows];
  for (int step = first_key; step < end_key; step += kKeys * teams) {
    const auto key = [&](int n) { return step + n * teams + own / team_size; };
    Pack<T, kCols> k[kKeys], v[kKeys];
    unrolled<kKeys>([&](int n) {
      const int64_t at = p.k.offset(heads.b, kv_head, min(key(n), end_key - 1)) + col;
      const int count = key(n) < end_key ? size - col : 0;
      k[n] = load_columns<kCols, kWidth>(p.k.span.as<T>() + at, count);
      v[n] = load_columns<kCols, kWidth>(p.v.span.as<T>() + at, count);
    });
    unrolled<kRows>([&](int r) {
      if (r >= rows) return;
      const RowTerms& row = memory.rows[r];
      const Floats<kCols> query = pack_at<kCols>(row.query + col);
      Floats<kKeys> s{};
      unrolled<kKeys>([&](int n) {
        unrolled<kCols>([&](int c) { s[n] = fmaf(query[c], widen(k[n][c]), s[n]); });
      });
#pragma unroll 1
      for (int other = team_size / 2; other > 0; other /= 2) {
        unrolled<kKeys>([&](int n) { s[n] += __shfl_xor_sync(kAllLanes, s[n], other); });
      }
      float top = running[r].largest;
      unrolled<kKeys>([&](int n) {
        s[n] = row.score(p, s[n], heads.scale, key(n));
        top = fmaxf(top, s[n]);
      });
      running[r].raise_to(top);
      unrolled<kKeys>([&](int n) { running[r].absorb(s[n], widen(v[n])); });
    });
  }

  unrolled<kRows>([&](int r) {
    if (r >= rows) return;
    running[r].merge_teams(team_size);
    float* to = memory.of_warps[r] + own / kWarp * (size + 2);
    if (lane() == 0) to[size] = running[r].largest, to[size + 1] = running[r].sum;
    unrolled<kCols>([&](int c) {
      if (lane() < team_size && col + c < size) to[col + c] = running[r].out[c];
    });
  });
  __syncthreads();
  for (int r = 0; r < rows && own < size; ++r) {
    const Partial merged(memory.of_warps[r], kWarps, size, own);
    if (split.parts == 1) {
      merged.finish(p, heads.b, head_of(r), query_of(r), own);
    } else {
      const int row = head * heads.group * heads.queries + first_row + r;
      merged.leave(split.partials + (row * split.parts + part) * (size + 2), size, own);
    }
  }
}

// A block for each row, and a thread for each column.
__global__ void merge_parts_kernel(const Attention p, const Split split) {
  const int row = blockIdx.x, col = threadIdx.x, size = p.head_size;
  const int queries = p.queries, heads = p.heads;
  if (col >= size) return;
  Partial(split.partials + row * split.parts * (size + 2), split.parts, size, col)
      .finish(p, row / queries / heads, row / queries % heads, row % queries, col);
}

}  // namespace

void decode(const Attention& p, void* stream) {
  require_launchable(p);
  if (p.batch == 0) return;
  const int64_t rows = p.batch * p.heads * p.queries;
  const int row_groups = ceil_div<int64_t>(p.group() * p.queries, kRows);
  const int64_t blocks = p.batch * p.kv_heads * row_groups;
  // A released entry point has no workspace, so there only a block's warps share the keys.
  const int64_t most =
      p.scratch.present() ? std::clamp<int64_t>(kMostBlocks / blocks, 1, kMostParts) : 1;
  const int keys_per_part = ceil_div(p.keys, most * kLeastKeysPerPart) * kLeastKeysPerPart;
  const int parts = ceil_div<int64_t>(p.keys, keys_per_part);
  float* partials = parts > 1 ? p.scratch.workspace(rows * parts * (p.head_size + 2)) : nullptr;
  const Split split{row_groups, parts, keys_per_part, partials};

  with_packing(p.q.span.dtype, p.head_size, are_aligned(p.k.span, p.v.span), [&](auto packing) {
    launch(decode_kernel<decltype(packing)>, {blocks * parts, kThreads, sizeof(Memory)}, stream, p,
           split);
  });
  if (parts > 1) {
    launch(merge_parts_kernel, {rows, whole_warps(p.head_size, kLargestHead)}, stream, p, split);
  }
  count_decoded_parts(parts);
}

}  // namespace msf::cuda

// An upper bound, because the shapes alone do not say which axis holds the queries.
int64_t msf::backend::attention_workspace(int64_t query_rows, int64_t head_size) {
  using namespace cuda;
  return std::min<int64_t>(query_rows * kMostParts, kMostBlocks * kRows) * (head_size + 2);
}
