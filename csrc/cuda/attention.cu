// Attention in the manner of FlashAttention-2: a block owns queries, and its softmax is kept up to
// date as keys stream past, so the scores never leave the registers.
#include "core/entry_point.h"
#include "cuda/attention_tile.cuh"

namespace msf::cuda {
namespace {

template <class Math>
struct Tiles {
  TileOf<Math> q;
  TileOf<Math, Math::kStep> k[Math::kStages], v[Math::kStages];
};

// For a thread's two rows. `sum` covers only its own columns until the end.
struct OnlineSoftmax {
  Floats<2> largest{{-INFINITY, -INFINITY}}, sum{};

  // While a row has no key, -inf - -inf must not make a NaN.
  MSF_DEVICE float reference(int half) const {
    return largest[half] == -INFINITY ? 0 : largest[half];
  }

  // Turns scores into weights. Returns the factor that brings earlier weights to their scale.
  template <int kCols>
  MSF_DEVICE Floats<2> absorb(Fragment<kCols>& scores) {
    Floats<2> rescale = largest;
    scores.for_each([&](float s, int half, int) { largest[half] = fmaxf(largest[half], s); });
    unrolled<2>([&](int half) {
      largest[half] = fmaxf(largest[half], __shfl_xor_sync(kAllLanes, largest[half], 1));
      largest[half] = fmaxf(largest[half], __shfl_xor_sync(kAllLanes, largest[half], 2));
      rescale[half] = exp_below(rescale[half], reference(half));
      sum[half] *= rescale[half];
    });
    scores.for_each(
        [&](float& s, int half, int) { sum[half] += s = exp_below(s, reference(half)); });
    return rescale;
  }
};

template <class Math>
__global__ void __launch_bounds__(Math::kThreads, 2) attention_kernel(const Attention p) {
  constexpr int kStep = Math::kStep;
  const Heads heads{p};
  const Place at = own_place<Math>(p.heads, heads.queries, true);
  const int kv_head = at.h / heads.group, query = at.first + warp_row();
  auto& tiles = shared<Tiles<Math>>();
  Fragment<Math::kHeadSize> out;
  OnlineSoftmax softmax;

  Math::fetch(tiles.q, heads.query_rows(p.q, at.b, at.h, at.first));
  const auto fetch = [&](int stage, int step) {
    Math::fetch(tiles.k[stage], heads.key_rows(p.k, at.b, kv_head, step * kStep));
    Math::fetch(tiles.v[stage], heads.key_rows(p.v, at.b, kv_head, step * kStep));
  };
  const auto compute = [&](int stage, int step) {
    if (query >= heads.queries) return;
    Fragment<kStep> scores = Math::times_transposed(tiles.q, tiles.k[stage]);
    heads.to_scores<false>(scores, at.b, at.h, query, step * kStep);
    const Floats<2> rescale = softmax.absorb(scores);
    out.for_each([&](float& x, int half, int) { x *= rescale[half]; });
    Math::add_product(out, scores, tiles.v[stage]);
  };
  pipeline<Math>(ceil_div(heads.keys_seen(at.first + kOwnRows<Math>), kStep), fetch, compute);

  Floats<2> norm;
  unrolled<2>([&](int half) {
    const float sum = lane_sum<4>(softmax.sum[half]);
    const int i = query + out.row(half);
    norm[half] = sum == 0 ? 0 : 1 / sum;
    if (i >= heads.queries || lane() % 4 > 0) return;
    p.row_max(at.b, at.h)[i] = softmax.reference(half);
    p.row_norm(at.b, at.h)[i] = norm[half];
  });
  store_rows<Math>(heads.query_rows(p.out, at.b, at.h, at.first), out, norm);
}

}  // namespace

// Not the device's capability: a new card may be running code that was built for an old one.
bool has_tensor_cores() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, attention_kernel<TensorCores<__half, 64>>));
  return attributes.ptxVersion >= 80;
}

}  // namespace msf::cuda

const char* msf::backend::refusal(const AttentionKind& kind) {
  if (kind.head_size > 0 && kind.head_size <= 128) return nullptr;
  return "CUDA attention needs a fixed head size of at most 128";
}

void msf::backend::run(const Attention& p, void* stream) {
  using namespace cuda;
  with_math(p, true, [&](auto math) {
    using Math = decltype(math);
    const Grid grid = grid_over<Math>(p, p.heads, p.queries, sizeof(Tiles<Math>));
    launch(attention_kernel<Math>, grid, stream, p);
  });
}

MSF_ATTENTION_ENTRY_POINTS(Attention)
MSF_ATTENTION_REFUSALS()
