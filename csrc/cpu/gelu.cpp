#include "core/gelu.h"
#include "core/entry_point.h"
#include "cpu/activations.h"
#include "cpu/output.h"
#include "cpu/rows.h"

namespace msf::cpu {
namespace {

// `bias` is null, or padded to whole vectors.
template <class Form, class T>
void forward_run(const T* x, const float* bias, Output<T> y, int64_t n) {
  for_each_vector(n, [&](int64_t i, auto count) {
    prefetch(x + i);
    const Vec v = load(x + i, count);
    y.put(i, gelu<Form, Math>(bias ? v + load(bias + i) : v), count);
  });
}

template <class Form, class T>
void backward_run(const T* x, const T* dy, const float* bias, Output<T> dx, float* dbias,
                  int64_t n) {
  for_each_vector(n, [&](int64_t i, auto count) {
    prefetch(x + i);
    prefetch(dy + i);
    const Vec v = load(x + i, count);
    const Vec result = load(dy + i, count) * gelu_slope<Form, Math>(bias ? v + load(bias + i) : v);
    dx.put(i, result, count);
    if (bias) store(dbias + i, load(dbias + i) + result);
  });
}

template <class T, class Problem>
Output<T> output(const Problem& p, Span y) {
  return p.bias ? Output(y.as<T>(), p.rows, p.cols) : Output(y.as<T>(), 1, p.rows * p.cols);
}

template <class Form, class T>
void forward(const Gelu& p, const T* x) {
  const Output<T> y = output<T>(p, p.y);
  if (!p.bias) {
    return in_flat_runs(p.rows * p.cols, [&](int64_t at, int64_t n) {
      forward_run<Form>(x + at, nullptr, y + at, n);
    });
  }
  Buffer biases;
  const float* bias = biases.widened(p.bias, p.cols, 0);
  RowBlocks::for_mapping(p.rows, p.cols).in_parallel([&](int64_t, int64_t first, int64_t end) {
    for (int64_t at = first * p.cols; at < end * p.cols; at += p.cols) {
      forward_run<Form>(x + at, bias, y + at, p.cols);
    }
  });
}

template <class Form, class T>
void backward(const GeluGrad& p, const T* x) {
  const T* dy = p.dy.as<T>();
  const Output<T> dx = output<T>(p, p.dx);
  if (!p.bias) {
    return in_flat_runs(p.rows * p.cols, [&](int64_t at, int64_t n) {
      backward_run<Form>(x + at, dy + at, nullptr, dx + at, nullptr, n);
    });
  }
  Buffer biases;
  const float* bias = biases.widened(p.bias, p.cols, 0);
  const RowBlocks blocks = RowBlocks::for_column_sums(p.rows, p.cols);
  float* memory = p.scratch.workspace(ColumnSums::floats_needed(p.rows, p.cols));
  const ColumnSums dbias(memory, blocks.size(), p.cols);
  blocks.in_parallel([&](int64_t block, int64_t first, int64_t end) {
    float* part = dbias.start(block);
    for (int64_t at = first * p.cols; at < end * p.cols; at += p.cols) {
      backward_run<Form>(x + at, dy + at, bias, dx + at, part, p.cols);
    }
  });
  dbias.finish(p.dbias);
}

}  // namespace
}  // namespace msf::cpu

void msf::backend::run(const Gelu& p, void*) {
  if (p.cols == 0) return;
  cpu::with_floats(p.x, [&](const auto* x) {
    *p.use_tanh ? cpu::forward<TanhForm>(p, x) : cpu::forward<ErfForm>(p, x);
  });
}

void msf::backend::run(const GeluGrad& p, void*) {
  cpu::with_floats(p.x, [&](const auto* x) {
    *p.use_tanh ? cpu::backward<TanhForm>(p, x) : cpu::backward<ErfForm>(p, x);
  });
}

MSF_ENTRY_POINT(Gelu)
MSF_ENTRY_POINT(GeluGrad)
MSF_ENTRY_POINT(BiasGeluGrad)
