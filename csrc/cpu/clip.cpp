#include "core/clip.h"

#include "core/entry_point.h"
#include "cpu/global_norm.h"
#include "cpu/multi_tensor.h"

namespace msf::cpu {
namespace {

void clip(const Entries<2>& x_and_y, double norm, const float* clip_norm) {
  require(is_limit(*clip_norm), "clip_norm", "must be above 0");
  Chunks(x_and_y).update<ClipRule>(&norm, clip_norm);
}

}  // namespace
}  // namespace msf::cpu

void msf::backend::run(const ClipByGlobalNorm& p, void*) {
  cpu::clip(p.x_and_y, cpu::global_norm(p.x), p.clip_norm);
}

void msf::backend::run(const ClipByNorm& p, void*) { cpu::clip(p.x_and_y, *p.norm, p.clip_norm); }

MSF_ENTRY_POINT(ClipByGlobalNorm)
MSF_ENTRY_POINT(ClipByNorm)
