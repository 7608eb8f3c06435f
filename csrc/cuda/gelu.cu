// A thread takes one pack of columns, and so loads its bias once for all its rows. Without a bias
// the whole tensor is one row.
#include "core/entry_point.h"
#include "core/gelu.h"
#include "cuda/activations.cuh"
#include "cuda/elementwise.cuh"
#include "cuda/reduce.cuh"

namespace msf::cuda {
namespace {

using Math = ActivationMath;

template <class T, int N>
__global__ void gelu_kernel(const Gelu p) {
  const int64_t col = own_pack<N>();
  if (col >= p.cols) return;
  const Floats<N> bias = load_or<N>(p.bias, col, 0);
  const bool use_tanh = *p.use_tanh;
  for (int64_t row = blockIdx.y; row < p.rows; row += gridDim.y) {
    const int64_t at = row * p.cols + col;
    Floats<N> x = widen(pack_at<N>(p.x.as<T>() + at));
    if (use_tanh) {
      unrolled<N>([&](int i) { x[i] = gelu<TanhForm, Math>(x[i] + bias[i]); });
    } else {
      unrolled<N>([&](int i) { x[i] = gelu<ErfForm, Math>(x[i] + bias[i]); });
    }
    pack_at<N>(p.y.as<T>() + at) = narrow<T>(x);
  }
}

template <class T, int N>
__global__ void gelu_grad_kernel(const GeluGrad p, float* partials) {
  const int64_t col = own_pack<N>();
  if (col >= p.cols) return;
  const Floats<N> bias = load_or<N>(p.bias, col, 0);
  const bool use_tanh = *p.use_tanh;
  Floats<N> dbias{};
  for (int64_t row = blockIdx.y; row < p.rows; row += gridDim.y) {
    const int64_t at = row * p.cols + col;
    const Floats<N> x = widen(pack_at<N>(p.x.as<T>() + at));
    Floats<N> grad = widen(pack_at<N>(p.dy.as<T>() + at));
    if (use_tanh) {
      unrolled<N>([&](int i) { grad[i] *= gelu_slope<TanhForm, Math>(x[i] + bias[i]); });
    } else {
      unrolled<N>([&](int i) { grad[i] *= gelu_slope<ErfForm, Math>(x[i] + bias[i]); });
    }
    unrolled<N>([&](int i) { dbias[i] += grad[i]; });
    pack_at<N>(p.dx.as<T>() + at) = narrow<T>(grad);
  }
  if (partials) pack_at<N>(partials + blockIdx.y * p.cols + col) = dbias;
}

template <class Problem>
Problem flat_unless_biased(Problem p) {
  if (!p.bias) p.cols *= p.rows, p.rows = 1;
  return p;
}

}  // namespace
}  // namespace msf::cuda

void msf::backend::run(const Gelu& problem, void* stream) {
  using namespace cuda;
  const Gelu p = flat_unless_biased(problem);
  with_packing(p.x.dtype, p.cols, are_aligned(p.x, p.bias, p.y), [&](auto packing) {
    using P = decltype(packing);
    const int64_t blocks_y = std::min(ceil_div<int64_t>(p.rows, 4), kMaxGridY);
    launch(gelu_kernel<typename P::Element, P::kWidth>, over_packs(p.cols / P::kWidth, blocks_y),
           stream, p);
  });
}

void msf::backend::run(const GeluGrad& problem, void* stream) {
  using namespace cuda;
  const GeluGrad p = flat_unless_biased(problem);
  const int64_t parts = column_sum_parts(p.rows, p.cols);
  float* partials = p.bias ? p.scratch.workspace(parts * p.cols) : nullptr;
  const bool is_aligned = are_aligned(p.x, p.dy, p.bias, p.dx, p.scratch.span);
  with_packing(p.x.dtype, p.cols, is_aligned, [&](auto packing) {
    using P = decltype(packing);
    launch(gelu_grad_kernel<typename P::Element, P::kWidth>, over_packs(p.cols / P::kWidth, parts),
           stream, p, partials);
  });
  if (p.bias) add_up_parts(partials, parts, p.cols, p.dbias, stream);
}

MSF_ENTRY_POINT(Gelu)
MSF_ENTRY_POINT(GeluGrad)
MSF_ENTRY_POINT(BiasGeluGrad)
