#include <cmath>

#include "core/entry_point.h"
#include "core/layer_norm.h"
#include "cpu/output.h"
#include "cpu/rows.h"

namespace msf::cpu {
namespace {

// A float32 mean is off by up to half a unit in the last place of the inputs, which is large beside
// their spread when they share an offset. The second pass measures that error and takes it out.
struct Moments {
  float rough_mean, mean_error, inverse_std;

  MSF_INLINE Moments(float rough, float centered_sum, float centered_squares, float n, float eps)
      : rough_mean(rough), mean_error(centered_sum / n) {
    const float variance = centered_squares / n - mean_error * mean_error;
    inverse_std = 1 / std::sqrt((variance < 0 ? 0 : variance) + eps);
  }

  MSF_INLINE Vec normalize(Vec x) const { return (x - rough_mean - mean_error) * inverse_std; }
};

template <class T>
MSF_INLINE float rough_mean(const T* x, int64_t n) {
  ChainedSum sum;
  for_each_vector_chained(
      n, [&](int64_t i, auto count, int chain) { sum[chain] += load(x + i, count); });
  return sum.total() / n;
}

template <class In, class T>
void forward_row(const In* x, const float* weight, const float* bias, Output<T> y, int64_t n,
                 float eps) {
  const float mean = rough_mean(x, n);
  ChainedSum sum, squares;
  for_each_vector_chained(n, [&](int64_t i, auto count, int chain) {
    const Vec d = zero_beyond(load(x + i, count) - mean, count);
    sum[chain] += d;
    squares[chain] += d * d;
  });
  const Moments moments(mean, sum.total(), squares.total(), n, eps);
  for_each_vector(n, [&](int64_t i, auto count) {
    prefetch(x + i, n * sizeof(In));  // The next row, while this one needs no memory.
    y.put(i, moments.normalize(load(x + i, count)) * load(weight + i) + load(bias + i), count);
  });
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

// With g = dy * weight and z the normalised input: dx = (g - mean(g) - z * mean(g * z)) / std.
template <class T>
void backward_row(const T* x, const T* dy, const T* dsum, const float* weight, Output<T> dx,
                  float* dweight, float* dbias, int64_t n, float eps) {
  const float mean = rough_mean(x, n);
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
  const Moments moments(mean, sum.total(), squares.total(), n, eps);
  const float g_mean = g_sum.total() / n;
  const float gz_mean = (gd_sum.total() / n - g_mean * moments.mean_error) * moments.inverse_std;
  // A row of one value has no gradient. There a fused multiply-add would leave the rounding error
  // of g in g - mean(g), and 1 / sqrt(eps) would magnify it.
  const float gain = n == 1 ? 0 : moments.inverse_std;
  for_each_vector(n, [&](int64_t i, auto count) {
    prefetch(x + i, n * sizeof(T));
    prefetch(dy + i, n * sizeof(T));
    const Vec z = moments.normalize(load(x + i, count)), incoming = load(dy + i, count);
    Vec result = (incoming * load(weight + i) - g_mean - z * gz_mean) * gain;
    if (dsum) result += load(dsum + i, count);
    dx.put(i, result, count);
    store(dweight + i, load(dweight + i) + incoming * z);
    store(dbias + i, load(dbias + i) + incoming);
  });
}

template <class T>
void forward(const LayerNorm& p, const T* x) {
  Buffer weights, biases;
  const float* weight = weights.widened(p.weight, p.cols, 1);
  const float* bias = biases.widened(p.bias, p.cols, 0);
  const Output y(p.y.as<T>(), p.rows, p.cols), sum(p.sum.as<T>(), p.rows, p.cols);
  RowBlocks::for_mapping(p.rows, p.cols).in_parallel([&](int64_t, int64_t first, int64_t end) {
    static thread_local Buffer row_buffer;
    for (int64_t at = first * p.cols; at < end * p.cols; at += p.cols) {
      if (p.residual) {
        float* row = row_buffer.reserve(pad_to_lanes(p.cols));
        add_row(x + at, p.residual.as<T>() + at, sum + at, row, p.cols);
        forward_row(row, weight, bias, y + at, p.cols, *p.eps);
      } else {
        forward_row(x + at, weight, bias, y + at, p.cols, *p.eps);
      }
    }
  });
}

template <class T>
void backward(const LayerNormGrad& p, const T* x) {
  Buffer weights;
  const float* weight = weights.widened(p.weight, p.cols, 1);
  const Output dx(p.dx.as<T>(), p.rows, p.cols);
  const RowBlocks blocks = RowBlocks::for_column_sums(p.rows, p.cols);
  const int64_t floats = ColumnSums::floats_needed(p.rows, p.cols);
  float* memory = p.scratch.workspace(2 * floats);
  const ColumnSums dweight(memory, blocks.size(), p.cols);
  const ColumnSums dbias(memory + floats, blocks.size(), p.cols);
  blocks.in_parallel([&](int64_t block, int64_t first, int64_t end) {
    float *dweight_part = dweight.start(block), *dbias_part = dbias.start(block);
    for (int64_t at = first * p.cols; at < end * p.cols; at += p.cols) {
      backward_row(x + at, p.dy.as<T>() + at, p.dsum ? p.dsum.as<T>() + at : nullptr, weight,
                   dx + at, dweight_part, dbias_part, p.cols, *p.eps);
    }
  });
  dweight.finish(p.dweight);
  dbias.finish(p.dbias);
}

}  // namespace
}  // namespace msf::cpu

void msf::backend::run(const LayerNorm& p, void*) {
  if (p.rows == 0 || p.cols == 0) return;
  cpu::with_floats(p.x, [&](const auto* x) { cpu::forward(p, x); });
}

void msf::backend::run(const LayerNormGrad& p, void*) {
  cpu::with_floats(p.x, [&](const auto* x) { cpu::backward(p, x); });
}

MSF_ENTRY_POINT(LayerNorm)
MSF_ENTRY_POINT(ResidualLayerNorm)
MSF_ENTRY_POINT(LayerNormGrad)
MSF_ENTRY_POINT(AffineLayerNormGrad)
