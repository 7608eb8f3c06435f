// Attention in the manner of FlashAttention-2: a block owns queries, and its softmax is kept up to
// date as keys stream past, so the scores never leave the registers.
#include <cfloat>

#include "core/entry_point.h"
#include "cuda/attention_scores.cuh"

namespace msf::cuda {
namespace {

// One tile each of keys and values, so that two blocks fit a multiprocessor of sm_80.
template <class Math>
struct Tiles {
  TileOf<Math> q;
  KeyTileOf<Math, Math::kStep> k, v;
  // The same in every thread and seldom read, so they leave the registers to the sums.
  Place at;
  HeadTerms terms;
  int end_key;
};

// For a thread's kRows rows. `sum` covers only its own columns until the end.
template <int kRows>
struct OnlineSoftmax {
  Floats<kRows> largest, sum{};

  // Finite, or a row with no key would make a NaN of -inf - -inf.
  MSF_DEVICE OnlineSoftmax() {
    unrolled<kRows>([&](int r) { largest[r] = -FLT_MAX; });
  }

  // Turns scores into weights, and brings the sums of earlier weights to their scale.
  template <class Scores, class Sums>
  MSF_DEVICE void absorb(Scores& scores, Sums& out) {
    const Floats<kRows> earlier = largest;
    bool has_risen = false;
    scores.for_each([&](float s, int r, int) { largest[r] = fmaxf(largest[r], s); });
    unrolled<kRows>([&](int r) {
      largest[r] = fmaxf(largest[r], __shfl_xor_sync(kAllLanes, largest[r], 1));
      largest[r] = fmaxf(largest[r], __shfl_xor_sync(kAllLanes, largest[r], 2));
      has_risen |= largest[r] > earlier[r];
    });
    // The branch also keeps ptxas from mixing this into the next product, which would spill.
    if (has_risen) {
      Floats<kRows> rescale;
      unrolled<kRows>([&](int r) { sum[r] *= rescale[r] = exp_below(earlier[r], largest[r]); });
      out.for_each([&](float& x, int r, int) { x *= rescale[r]; });
    }
    scores.for_each([&](float& s, int r, int) { sum[r] += s = exp_below(s, largest[r]); });
  }
};

template <class Math, class Softmax>
MSF_DEVICE void store_results(const Attention& p, const Place at, const Softmax& softmax,
                              const FragmentOf<Math>& out) {
  const Heads heads{p, at.b};
  PerRow<Math> norm;
  unrolled<PerRow<Math>::kWidth>([&](int r) {
    const float sum = lane_sum<4>(softmax.sum[r]);
    const int i = at.first + Math::warp_row() + out.row(r);
    norm[r] = sum == 0 ? 0 : 1 / sum;
    if (i >= heads.queries || lane() % 4 > 0) return;
    p.row_max(at.b, at.h)[i] = softmax.largest[r];
    p.row_norm(at.b, at.h)[i] = norm[r];
  });
  store_rows<Math>(p.out.span, heads.query_rows(at.h, at.first), out, norm);
}

// Machine code does not record a launch's sizes, so the name does, for .ci/attention_code.py.
template <class Math, int kThreads = Math::kThreads, int kSharedBytes = sizeof(Tiles<Math>)>
__global__ void __launch_bounds__(kThreads, 2) attention_kernel(const Attention p) {
  constexpr int kStep = Math::kStep;
  const Place at = own_place<Math>(p.heads, p.queries, true);
  const Heads heads{p, at.b};
  const int kv_head = at.h / heads.group, query = at.first + Math::warp_row();
  const int first_key = heads.first_step<kStep>(at.first);
  const int end_key = heads.end_key(at.first + kOwnRows<Math>);
  const int warp_keys = query < heads.queries ? heads.end_key(query + Math::kWarpRows) : 0;
  auto& tiles = shared<Tiles<Math>>();
  typename Math::Reader keys(heads.key_rows(kv_head, first_key));
  FragmentOf<Math> out;
  OnlineSoftmax<PerRow<Math>::kWidth> softmax;

  if (threadIdx.x == 0) tiles.at = at, tiles.terms = terms_of(heads, at.h), tiles.end_key = end_key;
  typename Math::Reader(heads.query_rows(at.h, at.first)).fetch(tiles.q, p.q.span);
  if (first_key < end_key) keys.fetch(tiles.k, p.k.span);
  finish_fetches<Math>();
  const auto& q = Math::hold(tiles.q);

  // The values arrive during the first product, and the next keys during the second.
  for (int key = first_key; key < tiles.end_key; key += kStep) {
    FragmentOf<Math, kStep> scores;
    keys.fetch(tiles.v, p.v.span);
    if (key < warp_keys) scores = Math::times_transposed(q, tiles.k);
    finish_fetches<Math>();

    keys.advance(kStep);
    if (key + kStep < tiles.end_key) keys.fetch(tiles.k, p.k.span);
    if (key < warp_keys) {
      to_scores<false>(scores, p, tiles.terms, tiles.at.first + Math::warp_row(), key);
      softmax.absorb(scores, out);
      Math::add_product(out, scores, tiles.v);
    }
    finish_fetches<Math>();
  }

  store_results<Math>(p, tiles.at, softmax, out);
}

}  // namespace

// Not the device's capability: a new card may be running code that was built for an old one.
bool has_tensor_cores() {
  cudaFuncAttributes attributes;
  using Math = TensorCores<__half, 64, Pass::kForward>;
  check(cudaFuncGetAttributes(&attributes, attention_kernel<Math>));
  return attributes.ptxVersion >= 80;
}

}  // namespace msf::cuda

const char* msf::backend::refusal(const AttentionKind& kind) {
  if (kind.head_size > 0 && kind.head_size <= 128) return nullptr;
  return "CUDA attention needs a fixed head size of at most 128";
}

void msf::backend::run(const Attention& p, void* stream) {
  using namespace cuda;
  if (p.is_decoding()) return decode(p, stream);
  with_math<Pass::kForward>(p, true, [&](auto math) {
    using Math = decltype(math);
    const Grid grid = grid_over<Math>(p, p.heads, p.queries, sizeof(Tiles<Math>));
    launch(attention_kernel<Math>, grid, stream, p);
  });
}

MSF_ATTENTION_ENTRY_POINTS(Attention)
MSF_ATTENTION_REFUSALS()
MSF_ENTRY_POINT(RangedAttention)
MSF_REFUSAL(RangedAttention, AttentionKind)
