// The rows of LayerNorm and RMSNorm. A block normalises one row at a time. Uncentered, each mean of
// a first power is the constant 0, and is left out of the block's sums.
#pragma once

#include "core/row_norm.h"
#include "cuda/reduce.cuh"
#include "cuda/row.cuh"

namespace msf::cuda {
namespace row_norm {

// The mean is in two parts, because one float cannot hold it to within a spread far below it.
struct Moments {
  float mean, correction, inverse_std;

  // From the sums of d = x - rough_mean, and of its square.
  MSF_DEVICE Moments(float rough_mean, float sum, float squares, float cols, float eps)
      : mean(rough_mean),
        correction(sum / cols),
        inverse_std(rsqrtf(fmaxf(squares / cols - correction * correction, 0) + eps)) {}

  // Uncentered. No mean carries a NaN on here, so fmaxf must not drop it.
  MSF_DEVICE Moments(float squares, float cols, float eps)
      : mean(0), correction(0), inverse_std(rsqrtf(squares / cols + eps)) {}

  MSF_DEVICE float normalized(float x) const { return (x - mean - correction) * inverse_std; }
};

// The shared memory of a row's two block sums: that of x, then kCount about the rough mean.
template <int kCount>
struct WarpSums {
  Floats<1> plain[kWarp];
  Floats<kCount> centered[kWarp];
};

template <class Row>
MSF_DEVICE float rough_mean(const Row& row, int64_t cols, Floats<1> (&of_warp)[kWarp]) {
  Floats<1> total{};
  Row::for_each(cols, [&](int slot, auto col) {
    const auto x = row.get(slot, col);
    unrolled<Row::kWidth>([&](int i) { total[0] += x[i]; });
  });
  return block_sum(total, of_warp)[0] / cols;
}

template <bool kIsCentered, class Row>
MSF_DEVICE Moments moments(const Row& row, int64_t cols, float eps) {
  auto& of_warp = shared<WarpSums<2>>();
  const float mean = kIsCentered ? rough_mean(row, cols, of_warp.plain) : 0;
  Floats<2> sums{};
  Row::for_each(cols, [&](int slot, auto col) {
    const auto x = row.get(slot, col);
    unrolled<Row::kWidth>([&](int i) {
      sums[0] += x[i] - mean;
      sums[1] += (x[i] - mean) * (x[i] - mean);
    });
  });
  if (!kIsCentered) return Moments(block_sum(Floats<1>{sums[1]}, of_warp.plain)[0], cols, eps);
  sums = block_sum(sums, of_warp.centered);
  return Moments(mean, sums[0], sums[1], cols, eps);
}

template <bool kIsCentered, class Row>
__global__ void __launch_bounds__(kRowThreads) forward_kernel(const RowNorm p) {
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

  const Moments m = moments<kIsCentered>(input, p.cols, *p.eps);
  if (!kIsCentered && p.rstd && threadIdx.x == 0) p.rstd[blockIdx.x] = m.inverse_std;
  Row::for_each(p.cols, [&](int slot, auto col) {
    const Floats<N> weight = load_or<N>(p.weight, col, 1),
                    bias = load_or<N>(kIsCentered ? p.bias : Span{}, col, 0);
    Floats<N> x = input.get(slot, col);
    unrolled<N>([&](int i) { x[i] = m.normalized(x[i]) * weight[i] + bias[i]; });
    pack_at<N>(p.y.as<T>() + start + col) = narrow<T>(x);
  });
}

// The weight, for a block that takes many rows. Beside a held row it is widened once into shared
// memory, after the WarpSums. A thread reads only what it wrote there, so this takes no barrier.
template <class Row>
class Weight {
  static constexpr int N = Row::kWidth;

 public:
  static size_t shared_bytes(int64_t cols) { return Row::kIsHeld ? cols * sizeof(float) : 0; }

  MSF_DEVICE Weight(Span weight, int64_t cols, void* room)
      : weight_(weight), widened_(static_cast<float*>(room)) {
    if constexpr (Row::kIsHeld) {
      Row::for_each(cols,
                    [&](int, int col) { pack_at<N>(widened_ + col) = load_or<N>(weight, col, 1); });
    }
  }

  MSF_DEVICE Floats<N> get(int64_t col) const {
    return Row::kIsHeld ? pack_at<N>(widened_ + col) : load_or<N>(weight_, col, 1);
  }

 private:
  Span weight_;
  float* widened_;
};

// Of d = x - rough_mean and g = dy * weight, the block's sums of d, d * d, g and g * d. Uncentered,
// it adds up only two, and has no rough mean whose barrier would guard the previous row's sums.
template <bool kIsCentered>
MSF_DEVICE Floats<4> gradient_sums(const Floats<4> own, WarpSums<4>& of_warp) {
  if (kIsCentered) return block_sum(own, of_warp.centered);
  const Floats<2> products = block_sum(Floats<2>{{own[1], own[3]}});
  return {{0, products[0], 0, products[1]}};
}

// dx = (g - mean(g) - z * mean(g * z)) * inverse_std, for g = dy * weight and z the normalised x.
// As z = (d - correction) * inverse_std, the sums of g and g * d can share the variance's barrier.
// The gradient of rstd itself adds drstd * rstd / cols to mean(g * z).
//
// Block b takes rows b, b + gridDim.x and so on, and leaves one row of each partial sum.
template <bool kIsCentered, class Row>
__global__ void __launch_bounds__(kRowThreads, 1)
    backward_kernel(const RowNormGrad p, float* partials) {
  using T = typename Row::Element;
  constexpr int N = Row::kWidth;
  // The registers have no room for two rows of float32, one of which is as many bytes in flight.
  constexpr bool kPrefetches = Row::kIsHeld && sizeof(T) == 2;
  auto& of_warp = shared<WarpSums<4>>();
  const float eps = *p.eps;

  Row next_input, next_output_grad;
  const auto fetch = [&](int64_t start) {
    next_input.read(p.x.as<T>() + start, p.cols);
    next_output_grad.read(p.dy.as<T>() + start, p.cols);
  };
  const int64_t first = blockIdx.x * p.cols, stride = gridDim.x * p.cols, end = p.rows * p.cols;
  if (kPrefetches) fetch(first);

  const Weight<Row> weights(p.weight, p.cols, &of_warp + 1);
  float* own_dweight = partials + first;
  float* own_dbias = own_dweight + stride;
  typename Row::Sums dweight, dbias;
  dweight.clear(own_dweight, p.cols);
  if (kIsCentered) dbias.clear(own_dbias, p.cols);

  for (int64_t start = first; start < end; start += stride) {
    if (!kPrefetches) fetch(start);
    const Row input = next_input, output_grad = next_output_grad;
    Row sum_grad;
    if (p.dsum) sum_grad.read(p.dsum.as<T>() + start, p.cols);
    if (kPrefetches && start + stride < end) fetch(start + stride);

    const float mean = kIsCentered ? rough_mean(input, p.cols, of_warp.plain) : 0;
    Floats<4> sums{};
    Row::for_each(p.cols, [&](int slot, auto col) {
      const Floats<N> x = input.get(slot, col), dy = output_grad.get(slot, col);
      const Floats<N> weight = weights.get(col);
      unrolled<N>([&](int i) {
        const float d = x[i] - mean, g = dy[i] * weight[i];
        sums[0] += d;
        sums[1] += d * d;
        sums[2] += g;
        sums[3] += g * d;
      });
    });
    sums = gradient_sums<kIsCentered>(sums, of_warp);
    if (!kIsCentered && p.drstd) sums[3] += p.drstd[start / p.cols];
    const Moments m =
        kIsCentered ? Moments(mean, sums[0], sums[1], p.cols, eps) : Moments(sums[1], p.cols, eps);
    const float shift = kIsCentered ? sums[2] / p.cols : 0;
    const float slope = (sums[3] / p.cols - m.correction * shift) * m.inverse_std;

    Row::for_each(p.cols, [&](int slot, auto col) {
      const Floats<N> x = input.get(slot, col), dy = output_grad.get(slot, col);
      const Floats<N> weight = weights.get(col);
      Floats<N> dx = p.dsum ? sum_grad.get(slot, col) : Floats<N>{};
      Floats<N> dw = dweight.get(slot, col), db = kIsCentered ? dbias.get(slot, col) : Floats<N>{};
      unrolled<N>([&](int i) {
        // Rounded apart, as it was in the sum: in a centered row of one value the two cancel.
        const float g = __fmul_rn(dy[i], weight[i]), z = m.normalized(x[i]);
        dx[i] += (g - shift - z * slope) * m.inverse_std;
        dw[i] += dy[i] * z;
        db[i] += dy[i];
      });
      pack_at<N>(p.dx.as<T>() + start + col) = narrow<T>(dx);
      dweight.set(own_dweight, slot, col, dw);
      if (kIsCentered) dbias.set(own_dbias, slot, col, db);
    });
  }
  dweight.flush(own_dweight, p.cols);
  if (kIsCentered) dbias.flush(own_dbias, p.cols);
}

}  // namespace row_norm

template <class Problem>
void normalize_rows(const Problem& p, void* stream) {
  using namespace row_norm;
  if (p.cols == 0 && !p.rstd) return;
  const bool is_aligned = are_aligned(p.x, p.residual, p.weight, p.bias, p.y, p.sum);
  with_row(p.x.dtype, p.cols, is_aligned, [&](auto row, int threads) {
    const Grid grid{p.rows, threads, sizeof(WarpSums<2>)};
    launch(forward_kernel<Problem::kIsCentered, typename decltype(row)::type>, grid, stream, p);
  });
}

template <class Problem>
void row_norm_gradients(const Problem& p, void* stream) {
  using namespace row_norm;
  if (p.cols == 0) return;
  const int64_t parts = column_sum_parts(p.rows, p.cols);
  float* partials = p.scratch.workspace((Problem::kIsCentered ? 2 : 1) * parts * p.cols);
  const bool is_aligned = are_aligned(p.x, p.dy, p.dsum, p.weight, p.dx, p.scratch.span);
  with_row(p.x.dtype, p.cols, is_aligned, [&](auto row, int threads) {
    using Row = typename decltype(row)::type;
    const Grid grid{parts, threads, sizeof(WarpSums<4>) + Weight<Row>::shared_bytes(p.cols)};
    launch(backward_kernel<Problem::kIsCentered, Row>, grid, stream, p, partials);
  });
  add_up_parts(partials, parts, p.cols, p.dweight, p.dbias, stream);
}

}  // namespace msf::cuda
