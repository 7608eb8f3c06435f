#include "core/backend.h"
#include "cpu/multi_tensor.h"

namespace msf::cpu {
namespace {

struct Squares {
  double weight = 0, grad = 0;
};

Squares sum_squares(const LarsRule rule, Span weight, Span grad, int64_t n) {
  SumOfSquares of_weight, of_grad;
  for_each_vector(n, [&](int64_t i, auto count) {
    const Vec w = load(weight, i, count);
    of_weight.add(w);
    of_grad.add(rule.measured(w, load(grad, i, count)));
  });
  return {of_weight.total(), of_grad.total()};
}

// Each tensor's sums of squares, added up in the order of its chunks.
std::vector<Squares> measure(const Lars& p, const Chunks& chunks) {
  std::vector<Squares> per_chunk(chunks.size()), per_tensor(p.tensors.size());
  chunks.in_parallel([&](const Chunk& c) {
    const LarsRule rule(p.settings, c.tensor);
    const LarsTensor& t = p.tensors[c.tensor];
    if (!rule.adapt) return;
    per_chunk[c.index] = sum_squares(rule, t.weight + c.begin, t.grad + c.begin, c.numel);
  });
  serially([&] {
    for (const Chunk& c : chunks) {
      per_tensor[c.tensor].weight += per_chunk[c.index].weight;
      per_tensor[c.tensor].grad += per_chunk[c.index].grad;
    }
  });
  return per_tensor;
}

void scale(const LarsRule rule, float ratio, Span weight, Span grad, Span scaled, int64_t n) {
  for_each_vector(n, [&](int64_t i, auto count) {
    store(scaled, i, rule.scaled(ratio, load(weight, i, count), load(grad, i, count)), count);
  });
}

void step(const LarsRule rule, float ratio, Span weight, Span grad, Span velocity, int64_t n) {
  for_each_vector(n, [&](int64_t i, auto count) {
    Vec w = load(weight, i, count), v = load(velocity, i, count);
    rule.step(ratio, w, load(grad, i, count), v);
    store(velocity, i, v, count);
    store(weight, i, w, count);
  });
}

}  // namespace
}  // namespace msf::cpu

void msf::backend::run(const Lars& p, void*) {
  const cpu::Chunks chunks(p.tensors);
  const std::vector<cpu::Squares> squares = cpu::measure(p, chunks);
  chunks.in_parallel([&](const cpu::Chunk& c) {
    const LarsRule rule(p.settings, c.tensor);
    const LarsTensor& t = p.tensors[c.tensor];
    const float ratio = rule.trust_ratio(squares[c.tensor].weight, squares[c.tensor].grad);
    const auto apply = p.scale_only ? cpu::scale : cpu::step;
    apply(rule, ratio, t.weight + c.begin, t.grad + c.begin, t.result + c.begin, c.numel);
  });
}

// A few doubles per chunk live on the heap.
int64_t msf::backend::norms_workspace(const std::vector<int64_t>&) { return 0; }
