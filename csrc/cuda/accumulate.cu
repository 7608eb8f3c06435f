#include "core/accumulate.h"
#include "core/entry_point.h"
#include "cuda/multi_tensor.cuh"

void msf::backend::run(const ClipAndAccumulate& p, void* stream) {
  using namespace cuda;
  run(p.norm_of_grads(), stream);
  for (const auto& batch : Batches<2>(p.sums_and_grads)) {
    update<AccumulateRule>(batch, stream, p.norm, p.clip_norm);
  }
}

MSF_ENTRY_POINT(ClipAndAccumulate)
