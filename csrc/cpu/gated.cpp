#include "core/gated.h"
#include "core/entry_point.h"
#include "cpu/activations.h"
#include "cpu/output.h"
#include "cpu/range.h"
#include "cpu/rows.h"

namespace msf::cpu {
namespace {

template <class Activation, class T>
void forward_run(const T* gate, const T* up, Output<T> y, int64_t n) {
  for_each_vector(n, [&](int64_t i, auto count) {
    prefetch(gate + i);
    prefetch(up + i);
    y.put(i, Activation::value(load(gate + i, count)) * load(up + i, count), count);
  });
}

template <class Activation, class T>
void backward_run(const T* gate, const T* up, const T* dy, Output<T> dgate, Output<T> dup,
                  int64_t n) {
  for_each_vector(n, [&](int64_t i, auto count) {
    prefetch(gate + i);
    prefetch(up + i);
    prefetch(dy + i);
    const Vec z = load(gate + i, count), incoming = load(dy + i, count);
    const Vec of_gate = Activation::backward(z, incoming * load(up + i, count));
    const Vec of_up = Activation::value(z) * incoming;
    dgate.put(i, of_gate, count);
    dup.put(i, of_up, count);
  });
}

// Rows are cut into runs, so that a few long ones still fill the threads. Calls
// body(place in gate, place in y, count).
template <class Body>
void in_runs(const Gate& p, const Body& body) {
  if (p.rows == 0 || p.cols == 0) return;
  const int64_t per_row = ceil_div(p.cols, kSmallTask);
  RowBlocks::for_mapping(p.rows * per_row, p.cols / per_row)
      .in_parallel([&](int64_t, int64_t first, int64_t end) {
        for (int64_t n = first; n < end; ++n) {
          const int64_t row = n / per_row;
          const Range run = piece(n % per_row, kSmallTask, p.cols);
          body(row * p.pitch + run.first, row * p.cols + run.first, run.count);
        }
      });
}

template <class Activation, class T>
void forward(const Gated& p, const T* gate) {
  const Output y(p.y.as<T>(), p.rows, p.cols);
  in_runs(p, [&](int64_t in, int64_t out, int64_t n) {
    forward_run<Activation>(gate + in, p.up.as<T>() + in, y + out, n);
  });
}

template <class Activation, class T>
void backward(const GatedGrad& p, const T* gate) {
  const Output dgate(p.dgate.as<T>(), p.rows, p.cols), dup(p.dup.as<T>(), p.rows, p.cols);
  in_runs(p, [&](int64_t in, int64_t out, int64_t n) {
    backward_run<Activation>(gate + in, p.up.as<T>() + in, p.dy.as<T>() + out, dgate + in, dup + in,
                             n);
  });
}

}  // namespace
}  // namespace msf::cpu

void msf::backend::run(const Gated& p, void*) {
  cpu::with_activation(p.activation(), [&](auto activation) {
    cpu::with_floats(p.gate,
                     [&](const auto* gate) { cpu::forward<decltype(activation)>(p, gate); });
  });
}

void msf::backend::run(const GatedGrad& p, void*) {
  cpu::with_activation(p.activation(), [&](auto activation) {
    cpu::with_floats(p.gate,
                     [&](const auto* gate) { cpu::backward<decltype(activation)>(p, gate); });
  });
}

MSF_ENTRY_POINT(GatedActivation)
MSF_ENTRY_POINT(GatedActivationGrad)
MSF_ENTRY_POINT(Swiglu)
MSF_ENTRY_POINT(SwigluGrad)
