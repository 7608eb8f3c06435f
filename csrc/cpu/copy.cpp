#include "core/copy.h"

#include "core/entry_point.h"
#include "cpu/multi_tensor.h"
#include "cpu/writable.h"

void msf::backend::run(const Copy& p, void*) {
  if (*p.condition == 0) return;
  cpu::require_writable<CopyRule>({&p.pairs.floats, &p.pairs.integers});
  cpu::Chunks(p.pairs.floats).update<CopyRule>(p.condition);
  cpu::Chunks(p.pairs.integers).in_parallel([](int64_t, int64_t, const Entry<2>& part) {
    const auto& [target, source] = part.spans;
    std::memmove(target.data, source.data, part.numel * size_of(target.dtype));
  });
}

MSF_ENTRY_POINT(Copy)
