#include "core/backend.h"
#include "cpu/multi_tensor.h"

namespace msf::cpu {
namespace {

void average(Span shadow, Span param, int64_t n, float rate) {
  if (shadow.dtype == param.dtype && (rate == 1 || is_integer(shadow.dtype))) {
    std::memmove(shadow.data, param.data, n * size_of(shadow.dtype));
  } else if (rate == 1) {
    for_each_vector(n,
                    [&](int64_t i, auto count) { store(shadow, i, load(param, i, count), count); });
  } else {
    for_each_vector(n, [&](int64_t i, auto count) {
      store(shadow, i, averaged(load(shadow, i, count), load(param, i, count), rate), count);
    });
  }
}

}  // namespace
}  // namespace msf::cpu

void msf::backend::run(const EmaUpdate& p, void*) {
  const float rate = *p.rate;
  if (rate == 0) return;
  cpu::Chunks(p.tensors).in_parallel([&](const cpu::Chunk& chunk) {
    const EmaTensor& t = p.tensors[chunk.tensor];
    cpu::average(t.shadow + chunk.begin, t.param + chunk.begin, chunk.numel, rate);
  });
}
