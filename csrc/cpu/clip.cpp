#include <numeric>

#include "core/backend.h"
#include "cpu/multi_tensor.h"

namespace msf::cpu {
namespace {

double sum_squares(Span x, int64_t n) {
  SumOfSquares sum;
  for_each_vector(n, [&](int64_t i, auto count) {
    prefetch((x + i).data);
    sum.add(load(x, i, count));
  });
  return sum.total();
}

void scale(Span y, Span x, int64_t n, float factor) {
  for_each_vector(n,
                  [&](int64_t i, auto count) { store(y, i, load(x, i, count) * factor, count); });
}

}  // namespace
}  // namespace msf::cpu

void msf::backend::run(const ClipByGlobalNorm& p, void*) {
  const cpu::Chunks chunks(p.tensors);
  std::vector<double> squares(chunks.size());
  chunks.in_parallel([&](const cpu::Chunk& c) {
    squares[c.index] = cpu::sum_squares(p.tensors[c.tensor].x + c.begin, c.numel);
  });
  float factor;
  cpu::serially([&] {
    factor = clip_factor(std::accumulate(squares.begin(), squares.end(), 0.0), *p.clip_norm);
  });
  chunks.in_parallel([&](const cpu::Chunk& c) {
    const ClipTensor& t = p.tensors[c.tensor];
    cpu::scale(t.y + c.begin, t.x + c.begin, c.numel, factor);
  });
}
