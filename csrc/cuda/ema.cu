#include "core/ema.h"
#include "core/entry_point.h"
#include "cuda/multi_tensor.cuh"

void msf::backend::run(const EmaUpdate& p, void* stream) {
  using namespace cuda;
  for (const auto& batch : Batches<2>(p.pairs.floats)) update<EmaRule>(batch, stream, p.rate);
  run(p.copy_of_integers(), stream);
}

MSF_ENTRY_POINT(EmaUpdate)
