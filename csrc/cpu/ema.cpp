#include "core/ema.h"

#include "core/entry_point.h"
#include "cpu/multi_tensor.h"

void msf::backend::run(const EmaUpdate& p, void* stream) {
  if (*p.rate == 0) return;  // Most compiled steps: not worth waking a thread.
  cpu::Chunks(p.pairs.floats).update<EmaRule>(p.rate);
  run(p.copy_of_integers(), stream);
}

MSF_ENTRY_POINT(EmaUpdate)
