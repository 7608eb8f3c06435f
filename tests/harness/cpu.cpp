#include "core/entry_point.h"
#include "cpu/multi_tensor.h"
#include "tests/harness/five.h"

void msf::backend::run(const Five& p, void*) { cpu::Chunks(p.entries).update<FiveRule>(p.rate); }

MSF_ENTRY_POINT(Five)
