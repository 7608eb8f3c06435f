// A block normalises one row at a time.
#include "core/entry_point.h"
#include "core/layer_norm.h"
#include "cuda/reduce.cuh"
#include "cuda/row.cuh"

namespace msf::cuda {
namespace {

// The mean is in two parts, because one float cannot hold it to within a spread far below it.
struct Moments {
  float mean, correction, inverse_std;

  MSF_DEVICE float normalized(float x) const { return (x - mean - correction) * inverse_std; }
};

template <class Row>
MSF_DEVICE Moments moments(const Row& row, int64_t cols, float eps) {
  Floats<1> total{};
  Row::for_each(cols, [&](int slot, auto col) {
    const auto x = row.get(slot, col);
    unrolled<Row::kWidth>([&](int i) { total[0] += x[i]; });
  });
  const float mean = block_sum(total)[0] / cols;

  Floats<2> sums{};
  Row::for_each(cols, [&](int slot, auto col) {
    const auto x = row.get(slot, col);
    unrolled<Row::kWidth>([&](int i) {
      sums[0] += x[i] - mean;
      sums[1] += (x[i] - mean) * (x[i] - mean);
    });
  });
  sums = block_sum(sums);
  const float correction = sums[0] / cols, variance = sums[1] / cols - correction * correction;
  return {mean, correction, rsqrtf(fmaxf(variance, 0) + eps)};
}

template <class Row>
__global__ void __launch_bounds__(kRowThreads) layer_norm_kernel(const LayerNorm p) {
  using T = typename Row::Element;
  constexpr int N = Row::kWidth;
  const int64_t start = blockIdx.x * p.cols;
  Row input;
  input.read(p.x.as<T>() + start, p.cols);
  if (p.residual) {  // The sum is normalised as it is stored, which is what backward reads.
    Row residual;
    residual.read(p.residual.as<T>() + start, p.cols);
    Row::for_each(p.cols, [&](int slot, auto col) {
      Floats<N> sum = input.get(slot, col), more = residual.get(slot, col);
      unrolled<N>([&](int i) { sum[i] += more[i]; });
      input.set(p.sum.as<T>() + start, slot, col, sum);
    });
    input.flush(p.sum.as<T>() + start, p.cols);
  }

  const Moments m = moments(input, p.cols, *p.eps);
  Row::for_each(p.cols, [&](int slot, auto col) {
    const Floats<N> weight = load_or<N>(p.weight, col, 1), bias = load_or<N>(p.bias, col, 0);
    Floats<N> x = input.get(slot, col);
    unrolled<N>([&](int i) { x[i] = m.normalized(x[i]) * weight[i] + bias[i]; });
    pack_at<N>(p.y.as<T>() + start + col) = narrow<T>(x);
  });
}

// Block b takes rows b, b + gridDim.x and so on, and leaves one row of each partial sum.
template <class Row>
__global__ void __launch_bounds__(kRowThreads)
    layer_norm_grad_kernel(const LayerNormGrad p, float* weight_partials, float* bias_partials) {
  using T = typename Row::Element;
  constexpr int N = Row::kWidth;
  float* own_dweight = weight_partials + blockIdx.x * p.cols;
  float* own_dbias = bias_partials + blockIdx.x * p.cols;
  typename Row::Sums dweight, dbias;
  dweight.clear(own_dweight, p.cols);
  dbias.clear(own_dbias, p.cols);

  for (int64_t row = blockIdx.x; row < p.rows; row += gridDim.x) {
    const int64_t start = row * p.cols;
    Row input, output_grad;
    input.read(p.x.as<T>() + start, p.cols);
    output_grad.read(p.dy.as<T>() + start, p.cols);
    const Moments m = moments(input, p.cols, *p.eps);

    Floats<2> sums{};  // Of g = dy * weight, and of g times the normalised input.
    Row::for_each(p.cols, [&](int slot, auto col) {
      const Floats<N> x = input.get(slot, col), dy = output_grad.get(slot, col);
      const Floats<N> weight = load_or<N>(p.weight, col, 1);
      Floats<N> dw = dweight.get(slot, col), db = dbias.get(slot, col);
      unrolled<N>([&](int i) {
        const float along = dy[i] * m.normalized(x[i]);
        sums[0] += dy[i] * weight[i];
        sums[1] += along * weight[i];
        dw[i] += along;
        db[i] += dy[i];
      });
      dweight.set(own_dweight, slot, col, dw);
      dbias.set(own_dbias, slot, col, db);
    });
    sums = block_sum(sums);
    const float shift = sums[0] / p.cols, slope = sums[1] / p.cols;

    Row::for_each(p.cols, [&](int slot, auto col) {
      const Floats<N> x = input.get(slot, col), dy = output_grad.get(slot, col);
      const Floats<N> weight = load_or<N>(p.weight, col, 1);
      Floats<N> dx = p.dsum ? widen(pack_at<N>(p.dsum.as<T>() + start + col)) : Floats<N>{};
      unrolled<N>([&](int i) {
        // Rounded apart, as it was in the sum: in a row of one value the two must cancel.
        const float g = __fmul_rn(dy[i], weight[i]);
        dx[i] += (g - shift - m.normalized(x[i]) * slope) * m.inverse_std;
      });
      pack_at<N>(p.dx.as<T>() + start + col) = narrow<T>(dx);
    });
  }
  dweight.flush(own_dweight, p.cols);
  dbias.flush(own_dbias, p.cols);
}

}  // namespace
}  // namespace msf::cuda

void msf::backend::run(const LayerNorm& p, void* stream) {
  using namespace cuda;
  if (p.cols == 0) return;
  const bool is_aligned = are_aligned(p.x, p.residual, p.weight, p.bias, p.y, p.sum);
  with_row(p.x.dtype, p.cols, is_aligned, [&](auto row, int threads) {
    const Grid grid{p.rows, threads, kBlockSumBytes};
    launch(layer_norm_kernel<typename decltype(row)::type>, grid, stream, p);
  });
}

void msf::backend::run(const LayerNormGrad& p, void* stream) {
  using namespace cuda;
  if (p.cols == 0) return;
  const int64_t parts = column_sum_parts(p.rows, p.cols);
  float* weight_partials = p.scratch.workspace(2 * parts * p.cols);
  float* bias_partials = weight_partials + parts * p.cols;
  const bool is_aligned = are_aligned(p.x, p.dy, p.dsum, p.weight, p.dx, p.scratch.span);
  with_row(p.x.dtype, p.cols, is_aligned, [&](auto row, int threads) {
    const Grid grid{parts, threads, kBlockSumBytes};
    launch(layer_norm_grad_kernel<typename decltype(row)::type>, grid, stream, p, weight_partials,
           bias_partials);
  });
  add_up_parts(weight_partials, parts, p.cols, p.dweight, stream);
  add_up_parts(bias_partials, parts, p.cols, p.dbias, stream);
}

MSF_ENTRY_POINT(LayerNorm)
MSF_ENTRY_POINT(ResidualLayerNorm)
MSF_ENTRY_POINT(LayerNormGrad)
MSF_ENTRY_POINT(AffineLayerNormGrad)
