#include "core/ema.h"

#include "core/entry_point.h"
#include "cpu/multi_tensor.h"
#include "cpu/writable.h"

void msf::backend::run(const EmaUpdate& p, void* stream) {
  if (*p.rate == 0) return;  // Most compiled steps: not worth waking a thread.
  require(is_share(*p.rate), "decay", "must be in [0, 1]");
  cpu::require_writable<EmaRule>({&p.pairs.floats, &p.pairs.integers});
  cpu::Chunks(p.pairs.floats).update<EmaRule>(p.rate);
  run(p.copy_of_integers(), stream);
}

MSF_ENTRY_POINT(EmaUpdate)
