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
    prefetch((weight + i).data);
    prefetch((grad + i).data);
    const Vec w = load(weight, i, count);
    of_weight.add(w);
    of_grad.add(rule.measured(w, load(grad, i, count)));
  });
  return {of_weight.total(), of_grad.total()};
}

void scale(const LarsRule rule, float ratio, Span weight, Span grad, Span scaled, int64_t n) {
  for_each_vector(n, [&](int64_t i, auto count) {
    store(scaled, i, rule.scaled(ratio, load(weight, i, count), load(grad, i, count)), count);
  });
}

void step(const LarsRule rule, float ratio, Span weight, Span grad, Span velocity, int64_t n) {
  for_each_vector(n, [&](int64_t i, auto count) {
    for (Span span : {weight, grad, velocity}) prefetch((span + i).data);
    Vec w = load(weight, i, count), v = load(velocity, i, count);
    rule.step(ratio, w, load(grad, i, count), v);
    store(velocity, i, v, count);
    store(weight, i, w, count);
  });
}

// Measures, then updates, the tensors [first, end).
void run_batch(const Lars& p, int64_t first, int64_t end) {
  const Chunks chunks(p.tensors, first, end);
  std::vector<Squares> per_chunk(chunks.size()), per_tensor(end - first);
  chunks.in_parallel([&](const Chunk& c) {
    const LarsRule rule(p.settings, c.tensor);
    const LarsTensor& t = p.tensors[c.tensor];
    if (!rule.adapt) return;
    per_chunk[c.index] = sum_squares(rule, t.weight + c.begin, t.grad + c.begin, c.numel);
  });
  serially([&] {
    for (const Chunk& c : chunks) {
      per_tensor[c.tensor - first].weight += per_chunk[c.index].weight;
      per_tensor[c.tensor - first].grad += per_chunk[c.index].grad;
    }
  });
  chunks.in_parallel([&](const Chunk& c) {
    const LarsRule rule(p.settings, c.tensor);
    const LarsTensor& t = p.tensors[c.tensor];
    const Squares& squares = per_tensor[c.tensor - first];
    const float ratio = rule.trust_ratio(squares.weight, squares.grad);
    const auto apply = p.scale_only ? scale : step;
    apply(rule, ratio, t.weight + c.begin, t.grad + c.begin, t.result + c.begin, c.numel);
  });
}

}  // namespace
}  // namespace msf::cpu

// In batches, so that the update finds in the caches what the norms have just read.
void msf::backend::run(const Lars& p, void*) {
  const int64_t enough = 4 * cpu::Chunks::kSize * cpu::thread_count(), count = p.tensors.size();
  for (int64_t first = 0, end = 0; first < count; first = end) {
    for (int64_t numel = 0; end < count && numel < enough; ++end) numel += p.tensors[end].numel;
    cpu::run_batch(p, first, end);
  }
}

// A few doubles per chunk live on the heap.
int64_t msf::backend::norms_workspace(const std::vector<int64_t>&) { return 0; }
