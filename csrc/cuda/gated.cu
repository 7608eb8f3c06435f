// A thread takes one pack of the result.
#include "core/entry_point.h"
#include "core/gated.h"
#include "cuda/activations.cuh"
#include "cuda/elementwise.cuh"

namespace msf::cuda {
namespace {

// Where gate and up have what y has at `out`.
MSF_DEVICE int64_t place_in_gate(const Gate& p, int64_t out) {
  return p.rows == 1 ? out : out + out / p.cols * (p.pitch - p.cols);
}

template <class T, int N>
__global__ void gated_kernel(const Gated p) {
  const int64_t out = own_pack<N>();
  if (out >= p.rows * p.cols) return;
  const int64_t in = place_in_gate(p, out);
  const Floats<N> gate = widen(pack_at<N>(p.gate.as<T>() + in));
  Floats<N> y = widen(pack_at<N>(p.up.as<T>() + in));
  with_activation_on<ActivationMath, float>(p.activation(), [&](auto activation) {
    unrolled<N>([&](int i) { y[i] *= activation.value(gate[i]); });
  });
  pack_at<N>(p.y.as<T>() + out) = narrow<T>(y);
}

template <class T, int N>
__global__ void gated_grad_kernel(const GatedGrad p) {
  const int64_t out = own_pack<N>();
  if (out >= p.rows * p.cols) return;
  const int64_t in = place_in_gate(p, out);
  const Floats<N> gate = widen(pack_at<N>(p.gate.as<T>() + in));
  const Floats<N> up = widen(pack_at<N>(p.up.as<T>() + in));
  const Floats<N> dy = widen(pack_at<N>(p.dy.as<T>() + out));
  Floats<N> dgate, dup;
  with_activation_on<ActivationMath, float>(p.activation(), [&](auto activation) {
    unrolled<N>([&](int i) {
      dgate[i] = activation.backward(gate[i], dy[i] * up[i]);
      dup[i] = activation.value(gate[i]) * dy[i];
    });
  });
  pack_at<N>(p.dgate.as<T>() + in) = narrow<T>(dgate);
  pack_at<N>(p.dup.as<T>() + in) = narrow<T>(dup);
}

}  // namespace
}  // namespace msf::cuda

void msf::backend::run(const Gated& p, void* stream) {
  using namespace cuda;
  with_packing(p.gate.dtype, p.cols, are_aligned(p.gate, p.up, p.y), [&](auto packing) {
    using P = decltype(packing);
    launch(gated_kernel<typename P::Element, P::kWidth>, over_packs(p.rows * p.cols / P::kWidth),
           stream, p);
  });
}

void msf::backend::run(const GatedGrad& p, void* stream) {
  using namespace cuda;
  const bool is_aligned = are_aligned(p.gate, p.up, p.dy, p.dgate, p.dup);
  with_packing(p.gate.dtype, p.cols, is_aligned, [&](auto packing) {
    using P = decltype(packing);
    launch(gated_grad_kernel<typename P::Element, P::kWidth>,
           over_packs(p.rows * p.cols / P::kWidth), stream, p);
  });
}

MSF_ENTRY_POINT(GatedActivation)
MSF_ENTRY_POINT(GatedActivationGrad)
MSF_ENTRY_POINT(Swiglu)
MSF_ENTRY_POINT(SwigluGrad)
