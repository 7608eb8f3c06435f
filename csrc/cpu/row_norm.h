// The rows of LayerNorm and RMSNorm. Uncentered, each mean of a first power is the constant 0, and
// the compiler drops the sums and subtractions that serve it.
#pragma once

#include <cmath>

#include "core/row_norm.h"
#include "cpu/output.h"
#include "cpu/rows.h"

namespace msf::cpu {
namespace row_norm {

// A float32 mean is off by up to half a unit in the last place of the inputs, which is large beside
// their spread when they share an offset. The second pass measures that error and takes it out.
struct Moments {
  float rough_mean, mean_error, inverse_std;

  // From the means of d = x - rough, and of its square.
  MSF_INLINE Moments(float rough, float d_mean, float d_square_mean, float eps)
      : rough_mean(rough), mean_error(d_mean) {
    const float variance = d_square_mean - mean_error * mean_error;
    inverse_std = 1 / std::sqrt((variance < 0 ? 0 : variance) + eps);
  }

  MSF_INLINE Vec normalize(Vec x) const { return (x - rough_mean - mean_error) * inverse_std; }
};

template <bool kIsCentered>
MSF_INLINE float center(const ChainedSum& sum, int64_t n) {
  return kIsCentered ? sum.total() / n : 0;
}

template <bool kIsCentered, class T>
MSF_INLINE float rough_mean(const T* x, int64_t n) {
  if (!kIsCentered) return 0;
  ChainedSum sum;
  for_each_vector_chained(
      n, [&](int64_t i, auto count, int chain) { sum[chain] += load(x + i, count); });
  return sum.total() / n;
}

// Returns rstd.
template <bool kIsCentered, class In, class T>
float forward_row(const In* x, const float* weight, const float* bias, Output<T> y, int64_t n,
                  float eps) {
  const float mean = rough_mean<kIsCentered>(x, n);
  ChainedSum sum, squares;
  for_each_vector_chained(n, [&](int64_t i, auto count, int chain) {
    const Vec d = zero_beyond(load(x + i, count) - mean, count);
    sum[chain] += d;
    squares[chain] += d * d;
  });
  const Moments moments(mean, center<kIsCentered>(sum, n), squares.total() / n, eps);
  for_each_vector(n, [&](int64_t i, auto count) {
    prefetch(x + i, n * sizeof(In));  // The next row, while this one needs no memory.
    const Vec scaled = moments.normalize(load(x + i, count)) * load(weight + i);
    y.put(i, kIsCentered ? scaled + load(bias + i) : scaled, count);
  });
  return moments.inverse_std;
}

// `rounded` gets the sum as it is stored, which is how the backward kernel will see it.
template <class T>
void add_row(const T* x, const T* residual, Output<T> sum, float* rounded, int64_t n) {
  for_each_vector(n, [&](int64_t i, auto count) {
    prefetch(x + i);
    prefetch(residual + i);
    const Vec total = load(x + i, count) + load(residual + i, count);
    sum.put(i, total, count);
    store(rounded + i, Codec<T>::decode(Codec<T>::encode(total)));
  });
}

// With g = dy * weight and z the normalised input: dx = (g - mean(g) - z * mean(g * z)) * rstd.
// The gradient of rstd itself adds drstd * rstd / n to mean(g * z).
template <bool kIsCentered, class T>
void backward_row(const T* x, const T* dy, const T* dsum, float drstd, const float* weight,
                  Output<T> dx, float* dweight, float* dbias, int64_t n, float eps) {
  const float mean = rough_mean<kIsCentered>(x, n);
  ChainedSum sum, squares, g_sum, gd_sum;
  for_each_vector_chained(n, [&](int64_t i, auto count, int chain) {
    const Vec d = zero_beyond(load(x + i, count) - mean, count);
    const Vec g = load(dy + i, count) * load(weight + i);
    chain %= 2;  // Four sums already hide the latency, and AVX2 has only 16 registers.
    sum[chain] += d;
    squares[chain] += d * d;
    g_sum[chain] += g;
    gd_sum[chain] += g * d;
  });
  const Moments moments(mean, center<kIsCentered>(sum, n), squares.total() / n, eps);
  const float g_mean = center<kIsCentered>(g_sum, n);
  const float gd_mean = (kIsCentered ? gd_sum.total() : gd_sum.total() + drstd) / n;
  const float gz_mean = (gd_mean - g_mean * moments.mean_error) * moments.inverse_std;
  // A centered row of one value has no gradient. There a fused multiply-add would leave the
  // rounding error of g in g - mean(g), and 1 / sqrt(eps) would magnify it.
  const float gain = kIsCentered && n == 1 ? 0 : moments.inverse_std;
  for_each_vector(n, [&](int64_t i, auto count) {
    prefetch(x + i, n * sizeof(T));
    prefetch(dy + i, n * sizeof(T));
    const Vec z = moments.normalize(load(x + i, count)), incoming = load(dy + i, count);
    Vec result = (incoming * load(weight + i) - g_mean - z * gz_mean) * gain;
    if (dsum) result += load(dsum + i, count);
    dx.put(i, result, count);
    store(dweight + i, load(dweight + i) + incoming * z);
    if (kIsCentered) store(dbias + i, load(dbias + i) + incoming);
  });
}

template <bool kIsCentered, class T>
void forward(const RowNorm& p, const T* x) {
  Buffer weights, biases;
  const float* weight = weights.widened(p.weight, p.cols, 1);
  const float* bias = kIsCentered ? biases.widened(p.bias, p.cols, 0) : nullptr;
  const Output y(p.y.as<T>(), p.rows, p.cols), sum(p.sum.as<T>(), p.rows, p.cols);
  RowBlocks::for_mapping(p.rows, p.cols).in_parallel([&](int64_t, int64_t first, int64_t end) {
    static thread_local Buffer row_buffer;
    for (int64_t row = first; row < end; ++row) {
      const int64_t at = row * p.cols;
      if (p.residual) {
        float* rounded = row_buffer.reserve(pad_to_lanes(p.cols));
        add_row(x + at, p.residual.as<T>() + at, sum + at, rounded, p.cols);
        forward_row<kIsCentered>(rounded, weight, bias, y + at, p.cols, *p.eps);
      } else {
        const float rstd = forward_row<kIsCentered>(x + at, weight, bias, y + at, p.cols, *p.eps);
        if (p.rstd) p.rstd[row] = rstd;
      }
    }
  });
}

template <bool kIsCentered, class T>
void backward(const RowNormGrad& p, const T* x) {
  Buffer weights;
  const float* weight = weights.widened(p.weight, p.cols, 1);
  const Output dx(p.dx.as<T>(), p.rows, p.cols);
  const RowBlocks blocks = RowBlocks::for_column_sums(p.rows, p.cols);
  const int64_t floats = ColumnSums::floats_needed(p.rows, p.cols);
  float* memory = p.scratch.workspace((kIsCentered ? 2 : 1) * floats);
  const ColumnSums dweight(memory, blocks.size(), p.cols);
  const ColumnSums dbias(memory + floats, blocks.size(), p.cols);
  blocks.in_parallel([&](int64_t block, int64_t first, int64_t end) {
    float *dweight_part = dweight.start(block),
          *dbias_part = kIsCentered ? dbias.start(block) : nullptr;
    for (int64_t at = first * p.cols; at < end * p.cols; at += p.cols) {
      const T* dsum = p.dsum ? p.dsum.as<T>() + at : nullptr;
      const float drstd = p.drstd ? p.drstd[at / p.cols] : 0;
      backward_row<kIsCentered>(x + at, p.dy.as<T>() + at, dsum, drstd, weight, dx + at,
                                dweight_part, dbias_part, p.cols, *p.eps);
    }
  });
  dweight.finish(p.dweight);
  if (kIsCentered) dbias.finish(p.dbias);
}

}  // namespace row_norm

template <class Problem>
void normalize_rows(const Problem& p) {
  if (p.rows == 0 || (p.cols == 0 && !p.rstd)) return;
  with_floats(p.x, [&](const auto* x) { row_norm::forward<Problem::kIsCentered>(p, x); });
}

template <class Problem>
void row_norm_gradients(const Problem& p) {
  with_floats(p.x, [&](const auto* x) { row_norm::backward<Problem::kIsCentered>(p, x); });
}

}  // namespace msf::cpu
