// What the attention kernels share. In each, a block owns some rows of one head, 16 to a warp, and
// the other side's rows stream past them in steps.
#pragma once

#include "cuda/attention_math.cuh"

namespace msf::cuda {

template <class Math>
constexpr int kOwnRows = Math::kThreads / kWarp * kWarpRows;

template <class Math, int kRows = kOwnRows<Math>>
using TileOf = Tile<typename Math::Element, kRows, Math::kHeadSize>;

// The difference comes first: a score of -3e38, as in a float mask, overflows when it is scaled.
MSF_DEVICE float exp_below(float score, float largest) {
  return exp2_approx((score - largest) * 1.44269504f);
}

// A block's batch, head and first row.
struct Place {
  int b, h, first;
};

// Blocks start in order, so under a causal mask those with the most work should come first.
template <class Math>
MSF_DEVICE Place own_place(int heads, int length, bool is_last_first) {
  const int tiles = ceil_div(length, int{kOwnRows<Math>});
  const int head = blockIdx.x / tiles, tile = blockIdx.x % tiles;
  return {head / heads, head % heads, (is_last_first ? tiles - 1 - tile : tile) * kOwnRows<Math>};
}

template <class Math>
Grid grid_over(const Attention& p, int64_t heads, int64_t length, size_t shared_bytes) {
  return {p.batch * heads * ceil_div<int64_t>(length, kOwnRows<Math>), Math::kThreads,
          shared_bytes};
}

// The problem as a kernel reads it: scalars loaded once, and positions in 32 bits.
struct Heads {
  const Attention& p;
  const int queries = p.queries, keys = p.keys, group = int(p.heads) / int(p.kv_heads);
  const int diagonal = p.diagonal();
  const float scale = p.scale();

  MSF_DEVICE Rows query_rows(const Matrices& m, int b, int h, int first) const {
    return {m.at(b, h, first), m.row, queries - first, int(p.head_size)};
  }
  MSF_DEVICE Rows key_rows(const Matrices& m, int b, int kv_head, int first) const {
    return {m.at(b, kv_head, first), m.row, keys - first, int(p.head_size)};
  }

  // How many keys the queries before `end` can see.
  MSF_DEVICE int keys_seen(int end) const {
    return max(min(min(end, queries) + diagonal, keys), 0);
  }

  // Turns products into scores, with -inf for all that is blocked or past an end.
  template <bool kKeysAreRows, int kCols>
  MSF_DEVICE void to_scores(Fragment<kCols>& s, int b, int h, int query, int key) const {
    const auto for_each = [&](auto body) {
      s.for_each([&](float& score, int half, int col) {
        const int row = s.row(half);
        body(score, query + (kKeysAreRows ? col : row), key + (kKeysAreRows ? row : col));
      });
    };
    const auto offset = [&](const Matrices& m, int i, int j) {
      return min(i, queries - 1) * m.row + min(j, keys - 1) * int(m.col);
    };
    if (p.bias) {
      const Span bias = p.bias.at(b, h, 0);
      // Always fused, because beside a huge bias backward must round exactly as forward did.
      for_each([&](float& x, int i, int j) {
        x = fmaf(x, scale, load<1>(bias, offset(p.bias, i, j))[0]);
      });
    } else {
      for_each([&](float& x, int, int) { x *= scale; });
    }
    if (p.mask) {
      const uint8_t* mask = p.mask.at(b, h, 0).as<uint8_t>();
      for_each([&](float& x, int i, int j) { x = mask[offset(p.mask, i, j)] ? -INFINITY : x; });
    }
    const int last_query = query + (kKeysAreRows ? kCols : kWarpRows) - 1;
    const int last_key = key + (kKeysAreRows ? kWarpRows : kCols) - 1;
    if (last_query >= queries || last_key >= keys || last_key > query + diagonal) {
      for_each([&](float& x, int i, int j) {
        x = i >= queries || j >= keys || j > i + diagonal ? -INFINITY : x;
      });
    }
  }
};

// Calls compute(stage, step) for each step, on tiles that fetch(stage, step) has brought. With two
// stages the next step's tiles arrive meanwhile. Tiles fetched before the call are there too.
template <class Math, class Fetch, class Compute>
MSF_DEVICE void pipeline(int steps, Fetch fetch, Compute compute) {
  if (steps > 0) fetch(0, 0);
  for (int step = 0; step < steps; ++step) {
    Math::wait();
    __syncthreads();  // This step's tiles are whole, and nobody still reads the last one's.
    if (Math::kStages == 2 && step + 1 < steps) fetch((step + 1) % 2, step + 1);
    compute(step % Math::kStages, step);
    if (Math::kStages == 1 && step + 1 < steps) {
      __syncthreads();
      fetch(0, step + 1);
    }
  }
  Math::wait();
}

// Stores the warp's rows of the block's tile, times one factor for each half.
template <class Math>
MSF_DEVICE void store_rows(const Rows& to, const Fragment<Math::kHeadSize>& x, Floats<2> factor) {
  unrolled<Math::kHeadSize / 4>([&](int i) {
    const int n = i / 2, half = i % 2, row = warp_row() + x.row(half), col = 8 * n + lane() % 4 * 2;
    const float* pair = &x.values[n][2 * half];
    if (row >= to.count || col >= to.width) return;
    Math::store_pair(to, row, col, {{pair[0] * factor[half], pair[1] * factor[half]}});
  });
}

// Whether the code that this device will run was compiled for sm_80 or newer.
bool has_tensor_cores();

// Calls body(Math) with the products that suit the problem.
template <class Body>
void with_math(const Attention& p, bool is_aligned, Body body) {
  require_accepted(p);
  require(std::max({p.batch, p.heads, p.heads * p.queries, p.keys}) <= 1'000'000'000,
          "query and key", "must have at most 1e9 rows in a batch item");
  const DType dtype = p.q.span.dtype;
  const bool fits_tensor_cores = dtype != DType::F32 && is_aligned && p.head_size % 8 == 0 &&
                                 are_aligned(p.q.span, p.k.span, p.v.span, p.out.span);
  const auto padded_to = [&](auto size) {
    constexpr int kSize = decltype(size)::value;
    if (!fits_tensor_cores || !has_tensor_cores()) return body(PlainCores<kSize>{});
    if (dtype == DType::F16) return body(TensorCores<__half, kSize>{});
    body(TensorCores<__nv_bfloat16, kSize>{});
  };
  if (p.head_size <= 32) return padded_to(std::integral_constant<int, 32>{});
  if (p.head_size <= 64) return padded_to(std::integral_constant<int, 64>{});
  padded_to(std::integral_constant<int, 128>{});
}

}  // namespace msf::cuda
