#include "core/clip.h"

#include "core/entry_point.h"
#include "cpu/global_norm.h"
#include "cpu/multi_tensor.h"

void msf::backend::run(const ClipByGlobalNorm& p, void*) {
  const double norm = cpu::global_norm(p.x);
  cpu::Chunks(p.x_and_y).update<ClipRule>(&norm, p.clip_norm);
}

MSF_ENTRY_POINT(ClipByGlobalNorm)
