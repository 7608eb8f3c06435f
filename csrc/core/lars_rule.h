// The arithmetic of LARS, written once for scalars and SIMD vectors.
#pragma once

#include <cmath>

#include "core/options.h"
#include "core/span.h"

namespace msf {

// One value for all tensors (stride 0), or one each.
struct PerTensor {
  const float* values;
  int stride;

  MSF_INLINE float operator[](int64_t tensor) const { return values[tensor * stride]; }
};

struct LarsSettings {
  PerTensor adapt, lr, weight_decay;
  const float *momentum, *dampening, *coefficient, *epsilon, *loss_scale;
  const int64_t* flags;
};

// The settings of one tensor. Construct it only where the settings' memory can be read.
struct LarsRule {
  bool adapt;
  float lr, decay, momentum, undamped, coefficient, epsilon, unscale;
  int64_t flags;

  MSF_INLINE LarsRule(const LarsSettings& s, int64_t tensor)
      : adapt(s.adapt[tensor] != 0),
        lr(s.lr[tensor]),
        decay(adapt ? s.weight_decay[tensor] : 0),
        momentum(*s.momentum),
        undamped(1 - *s.dampening),
        coefficient(*s.coefficient),
        epsilon(*s.epsilon),
        unscale(1 / *s.loss_scale),
        flags(*s.flags) {}

  // What the trust ratio divides by the norm of.
  template <class V>
  MSF_INLINE V measured(V w, V g) const {
    return flags & kDecayInNorm ? g * unscale + w * decay : g * unscale;
  }

  // From the sums of squares of the weight and of measured().
  MSF_INLINE float trust_ratio(double weight_squares, double grad_squares) const {
    if (!adapt) return 1;
    const double w = sqrt(weight_squares), g = sqrt(grad_squares);
    const double divisor = g + (flags & kDecayInNorm ? 0 : decay * w) + epsilon;
    double ratio = divisor == 0 ? 0 : coefficient * w / divisor;
    if ((flags & kSkipZeroNorm) && (w == 0 || g == 0)) ratio = 1;
    if ((flags & kUseClip) && ratio != 0) ratio = ratio >= lr ? 1 : ratio / lr;
    return static_cast<float>(ratio);
  }

  template <class V>
  MSF_INLINE V scaled(float ratio, V w, V g) const {
    return (g * unscale + w * decay) * ratio;
  }

  template <class V>
  MSF_INLINE void step(float ratio, V& w, V g, V& velocity) const {
    g = scaled(ratio, w, g);
    velocity = velocity * momentum + g * undamped;
    w -= (flags & kNesterov ? g + velocity * momentum : velocity) * lr;
  }
};

}  // namespace msf
