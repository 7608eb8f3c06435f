#include "core/backend.h"
#include "cuda/multi_tensor.cuh"

namespace msf::cuda {
namespace {

__global__ void ema_kernel(const Batch<EmaTensor> batch, const float* given_rate) {
  const float rate = *given_rate;
  if (rate == 0) return;
  const Chunk chunk = batch.own_chunk();
  const EmaTensor t = batch.tensors[chunk.slot];

  if (is_integer(t.shadow.dtype)) {
    char *to = (t.shadow + chunk.begin).as<char>(), *from = (t.param + chunk.begin).as<char>();
    const int bytes = chunk.numel * size_of(t.shadow.dtype);
    for (int i = threadIdx.x; i < bytes; i += kChunkThreads) to[i] = from[i];
  } else if (rate == 1) {
    const auto copy = [](auto shadow, auto param) { shadow.set(param.get()); };
    for_each_pack(chunk, copy, t.shadow, t.param);
  } else {
    const auto average = [&](auto shadow, auto param) {
      auto s = shadow.get(), p = param.get();
      unrolled<decltype(shadow)::kWidth>([&](int i) { s[i] = averaged(s[i], p[i], rate); });
      shadow.set(s);
    };
    for_each_pack(chunk, average, t.shadow, t.param);
  }
}

}  // namespace
}  // namespace msf::cuda

void msf::backend::run(const EmaUpdate& p, void* stream) {
  using namespace cuda;
  for (const auto& batch : Batches(p.tensors))
    launch(ema_kernel, batch.grid(), stream, batch, p.rate);
}
