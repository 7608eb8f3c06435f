// The integers that select an op's variant. Mirrored in mindspore_fused/_catalog.
#pragma once

#include <cstdint>

namespace msf {

enum LarsFlag : int64_t {
  kNesterov = 1,
  kUseClip = 2,
  kSkipZeroNorm = 4,
  kDecayInNorm = 8,
  kKeepIdleVelocity = 16
};
enum Causal : int64_t { kNotCausal, kTopLeft, kBottomRight };
enum Activation : int64_t { kGelu, kGeluTanh, kRelu, kSilu };

}  // namespace msf
