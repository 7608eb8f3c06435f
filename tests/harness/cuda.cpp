#include "core/entry_point.h"
#include "cuda/multi_tensor.cuh"
#include "tests/harness/five.h"

void msf::backend::run(const Five& p, void* stream) {
  for (const auto& batch : cuda::Batches<5>(p.entries))
    cuda::update<FiveRule>(batch, stream, p.rate);
}

MSF_ENTRY_POINT(Five)
