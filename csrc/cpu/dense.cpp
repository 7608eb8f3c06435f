#include "core/dense.h"

#include "core/entry_point.h"
#include "cpu/activations.h"
#include "cpu/epilogues.h"
#include "cpu/rows.h"

namespace msf::cpu {
namespace {

Epilogue activating(const Dense& p) {
  Epilogue chosen;
  with_floats(p.y, [&](auto* y) {
    auto* z = static_cast<decltype(y)>(p.z.data);
    with_activation(*p.activation, [&, width = p.outputs](auto activation) {
      chosen = epilogue(width, p.bias, [=](int64_t at, Vec v, auto count) {
        store_in_rows(z + at, width, v, count);
        store_in_rows(y + at, width, activation.value(v), count);
      });
    });
  });
  return chosen;
}

template <class Activation, class T>
void activation_backward(const T* z, const T* dy, T* dz, int64_t n) {
  for_each_vector(n, [&](int64_t i, auto count) {
    prefetch(z + i);
    prefetch(dy + i);
    store(dz + i, Activation::backward(load(z + i, count), load(dy + i, count)), count);
  });
}

template <class T>
void sum_rows(const DenseBiasGrad& p, const T* dz) {
  const RowBlocks blocks = RowBlocks::for_column_sums(p.rows, p.cols);
  const ColumnSums dbias(p.scratch.workspace(ColumnSums::floats_needed(p.rows, p.cols)),
                         blocks.size(), p.cols);
  blocks.in_parallel([&, cols = p.cols](int64_t block, int64_t first, int64_t end) {
    float* part = dbias.start(block);
    for (const T* row = dz + first * cols; row < dz + end * cols; row += cols) {
      for_each_vector(cols, [=](int64_t j, auto count) {
        store(part + j, load(part + j) + load(row + j, count));
      });
    }
  });
  dbias.finish(p.dbias);
}

}  // namespace
}  // namespace msf::cpu

namespace msf::backend {

using cpu::Operand;

void run(const Dense& p, void*) {
  cpu::gemm(cpu::factors_for(*p.narrow), Operand::rows(p.x, p.rows, p.inputs),
            Operand::rows(p.weight, p.outputs, p.inputs),
            p.activation ? cpu::activating(p) : cpu::storing(p.y, p.outputs, p.bias));
}

void run(const DenseInputGrad& p, void*) {
  cpu::gemm(cpu::factors_for(*p.narrow), Operand::rows(p.dz, p.rows, p.outputs),
            Operand::columns(p.weight, p.outputs, p.inputs), cpu::storing(p.gradient, p.inputs));
}

void run(const DenseWeightGrad& p, void*) {
  cpu::gemm(cpu::factors_for(*p.narrow), Operand::columns(p.dz, p.rows, p.outputs),
            Operand::columns(p.x, p.rows, p.inputs), cpu::storing(p.gradient, p.inputs));
}

void run(const DenseBiasGrad& p, void*) {
  if (p.cols == 0) return;
  cpu::with_floats(p.dz, [&](const auto* dz) { cpu::sum_rows(p, dz); });
}

void run(const ActivationGrad& p, void*) {
  cpu::with_floats(p.z, [&](auto* z) {
    auto *dy = static_cast<decltype(z)>(p.dy.data), *dz = static_cast<decltype(z)>(p.dz.data);
    cpu::with_activation(*p.activation, [&](auto activation) {
      cpu::in_flat_runs(p.numel, [&](int64_t at, int64_t n) {
        cpu::activation_backward<decltype(activation)>(z + at, dy + at, dz + at, n);
      });
    });
  });
}

}  // namespace msf::backend

MSF_ENTRY_POINT(Dense)
MSF_ENTRY_POINT(ActivatedDense)
MSF_ENTRY_POINT(ActivationGrad)
MSF_ENTRY_POINT(DenseInputGrad)
MSF_ENTRY_POINT(DenseWeightGrad)
MSF_ENTRY_POINT(DenseBiasGrad)
