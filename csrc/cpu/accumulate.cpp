#include "core/accumulate.h"

#include "core/entry_point.h"
#include "cpu/multi_tensor.h"
#include "cpu/writable.h"

void msf::backend::run(const ClipAndAccumulate& p, void* stream) {
  require(is_limit(*p.clip_norm), "clip_norm", "must be above 0");
  cpu::require_writable<AccumulateRule>({&p.sums_and_grads});
  run(p.norm_of_grads(), stream);
  cpu::Chunks(p.sums_and_grads).update<AccumulateRule>(p.norm, p.clip_norm);
}

MSF_ENTRY_POINT(ClipAndAccumulate)
