// What the attention kernels share. In each, a block owns some rows of one head, and the other
// side's rows stream past them in steps.
#pragma once

#include "core/attention.h"
#include "cuda/attention_plain_cores.cuh"
#include "cuda/attention_split_cores.cuh"
#include "cuda/attention_tensor_cores.cuh"

namespace msf::cuda {

template <class Math>
constexpr int kOwnRows = Math::kThreads / kWarp * Math::kWarpRows;

template <class Math, int kRows = kOwnRows<Math>>
using TileOf = Tile<typename Math::Element, kRows, Math::kHeadSize>;

template <class Math, int kRows>
using KeyTileOf = KeyTile<typename Math::Element, kRows, Math::kHeadSize>;

template <class Math, int kCols = Math::kHeadSize>
using FragmentOf = Fragment<Math::kWarpRows, kCols>;

// One float for each of a thread's rows.
template <class Math>
using PerRow = Floats<Math::kWarpRows / 8>;

// After it the tiles that were fetched are whole, and nobody still reads the others.
template <class Math>
MSF_DEVICE void finish_fetches() {
  Math::wait();
  __syncthreads();
}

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

// One batch item as a kernel reads it: scalars loaded once, and positions in 32 bits.
struct Heads {
  const Attention& p;
  const int b;
  const int queries = p.queries, group = int(p.heads) / int(p.kv_heads);
  const Band<int> band = p.band<int>(b);
  const float scale = p.has_valid_length(b) ? p.scale() : NAN;  // A kernel cannot raise.

  MSF_DEVICE Rows query_rows(int h, int first) const {
    return {p.q.offset(b, h, first), p.q.row, queries - first, int(p.head_size)};
  }
  // They end at the item's key length, so that nothing past it is read.
  MSF_DEVICE Rows key_rows(int kv_head, int first) const {
    return {p.k.offset(b, kv_head, first), p.k.row, band.keys - first, int(p.head_size)};
  }

  // No query before `end` sees a key from this one on.
  MSF_DEVICE int end_key(int end) const { return band.end_key(min(end, queries) - 1); }

  // Steps over keys start at a multiple of their length, where a bias or a mask is aligned.
  template <int kStep>
  MSF_DEVICE int first_step(int query) const {
    return band.first_key(query) / kStep * kStep;
  }
};

// Stores the warp's rows of the block's tile, each times its factor.
template <class Math>
MSF_DEVICE void store_rows(Span to, const Rows& rows, const FragmentOf<Math>& x,
                           const PerRow<Math>& factor) {
  unrolled<PerRow<Math>::kWidth>([&](int r) {
    const int row = Math::warp_row() + x.row(r);
    if (row >= rows.count) return;
    unrolled<Math::kHeadSize / 8>([&](int n) {
      const Floats<2> pair{{x.at(r, 2 * n) * factor[r], x.at(r, 2 * n + 1) * factor[r]}};
      if (x.col(2 * n) < rows.width) Math::store_pair(to, rows, row, x.col(2 * n), pair);
    });
  });
}

// Whether the code that this device will run was compiled for sm_80 or newer.
bool has_tensor_cores();

inline void require_launchable(const Attention& p) {
  require_accepted(p);
  require(std::max({p.batch, p.heads, p.heads * p.queries, p.keys}) <= 1'000'000'000,
          "query and key", "must have at most 1e9 rows in a batch item");
}

// The forward kernel for a problem that is_decoding().
void decode(const Attention& p, void* stream);

// Calls body(Math) with the products that suit the problem. All of them keep their results in the
// tensor cores' layout, so that one set of kernels serves all.
template <Pass kPass, class Body>
void with_math(const Attention& p, bool is_aligned, Body body) {
  require_launchable(p);
  const DType dtype = p.q.span.dtype;
  const bool fits_tensor_cores =
      is_aligned && p.head_size % 8 == 0 && are_aligned(p.q.span, p.k.span, p.v.span, p.out.span);
  const auto padded_to = [&](auto size) {
    constexpr int kSize = decltype(size)::value;
    if (!fits_tensor_cores || !has_tensor_cores()) return body(PlainCores<kSize, kPass>{});
    if (dtype == DType::F32) return body(SplitCores<kSize, kPass>{});
    if (dtype == DType::F16) return body(TensorCores<__half, kSize, kPass>{});
    body(TensorCores<__nv_bfloat16, kSize, kPass>{});
  };
  if (p.head_size <= 32) return padded_to(std::integral_constant<int, 32>{});
  if (p.head_size <= 64) return padded_to(std::integral_constant<int, 64>{});
  padded_to(std::integral_constant<int, 128>{});
}

}  // namespace msf::cuda
