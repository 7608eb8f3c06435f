// LARS (You, Gitman and Ginsburg, 2017), as MindSpore defines it. For g = grad / loss_scale:
//
//   ratio    = coefficient * |w| / (|g| + weight_decay * |w| + epsilon)
//   scaled   = ratio * (g + weight_decay * w)
//   velocity = momentum * velocity + (1 - dampening) * scaled
//   w       -= lr * velocity,  or with Nesterov  lr * (scaled + momentum * velocity)
//
// With kKeepIdleVelocity a momentum of 0 gives  w -= lr * scaled  and leaves the velocity, as SGD
// does.
#pragma once

#include "core/options.h"
#include "core/rule.h"

namespace msf {

struct LarsTrust {
  float coefficient, epsilon;
  int64_t flags;

  // Real is double where the device has it.
  template <class Real>
  MSF_RULE float ratio(Real weight_norm, Real grad_norm, float decay, float lr) const {
    const Real divisor = grad_norm + (flags & kDecayInNorm ? 0 : decay * weight_norm) + epsilon;
    Real found = divisor == 0 ? 0 : coefficient * weight_norm / divisor;
    if ((flags & kSkipZeroNorm) && (weight_norm == 0 || grad_norm == 0)) found = 1;
    if ((flags & kUseClip) && found != 0) found = found >= lr ? 1 : found / lr;
    return static_cast<float>(found);
  }
};

struct Momentum {
  float momentum, undamped;
  bool is_nesterov, is_idle;

  template <class Settings>
  MSF_RULE explicit Momentum(const Settings& s)
      : momentum(value_of(s.momentum)),
        undamped(1 - value_of(s.dampening)),
        is_nesterov(value_of(s.flags) & kNesterov),
        is_idle(momentum == 0 && (value_of(s.flags) & kKeepIdleVelocity)) {}

  template <class V>
  MSF_RULE void descend(V& weight, V& scaled, V& velocity, float lr) const {
    if (is_idle) {
      weight += scaled * -lr;
      return;
    }
    velocity *= momentum;
    velocity += scaled * undamped;
    if (is_nesterov) {
      scaled += velocity * momentum;
      weight += scaled * -lr;
    } else {
      weight += velocity * -lr;
    }
  }
};

// The settings of one tensor. Construct it only where the settings' memory can be read.
struct Lars {
  bool adapts;
  float lr, decay, unscale;
  Momentum momentum;
  LarsTrust trust;

  template <class Settings>
  MSF_RULE Lars(int64_t tensor, const Settings& s)
      : adapts(value_of(s.adapt, tensor) != 0),
        lr(value_of(s.lr, tensor)),
        decay(adapts ? value_of(s.weight_decay, tensor) : 0),
        unscale(1 / value_of(s.loss_scale)),
        momentum(s),
        trust{value_of(s.coefficient), value_of(s.epsilon), value_of(s.flags)} {
    const bool is_in_range = is_amount(lr) && is_amount(value_of(s.weight_decay, tensor)) &&
                             is_amount(momentum.momentum) && is_amount(value_of(s.dampening)) &&
                             is_amount(trust.coefficient) && is_amount(trust.epsilon) &&
                             is_divisor(value_of(s.loss_scale));
    if (!is_in_range) unscale = kNaN;
  }

  template <class V>
  MSF_RULE void scale(V& scaled, const V& weight, const V& grad, float ratio) const {
    scaled = grad * unscale;
    scaled += weight * decay;
    scaled *= ratio;
  }
};

// Leaves the two tensors whose norms the trust ratio needs.
struct LarsNorms : Operands<kRead, kRead> {
  Lars lars;

  template <class Settings>
  MSF_RULE LarsNorms(int64_t tensor, const Settings& settings) : lars(tensor, settings) {}

  MSF_RULE bool acts() const { return lars.adapts; }

  template <class V>
  MSF_RULE void operator()(const V& weight, V& grad) const {
    grad *= lars.unscale;
    if (lars.trust.flags & kDecayInNorm) grad += weight * lars.decay;
  }

  template <class Real>
  MSF_RULE float trust_ratio(Real weight_norm, Real grad_norm) const {
    return lars.trust.ratio(weight_norm, grad_norm, lars.decay, lars.lr);
  }
};

struct LarsWithRatio {
  Lars lars;
  float ratio;

  template <class Settings, class Ratios>
  MSF_RULE LarsWithRatio(int64_t tensor, const Settings& settings, const Ratios& ratios)
      : lars(tensor, settings), ratio(ratios[tensor]) {}
};

struct LarsScaleRule : Operands<kRead, kRead, kWritten>, LarsWithRatio {
  template <class... Given>
  MSF_RULE explicit LarsScaleRule(int64_t tensor, const Given&... given)
      : LarsWithRatio(tensor, given...) {}

  template <class V>
  MSF_RULE void operator()(const V& weight, const V& grad, V& scaled) const {
    lars.scale(scaled, weight, grad, ratio);
  }
};

struct LarsUpdateRule : Operands<kUpdated, kRead, kUpdated>, LarsWithRatio {
  template <class... Given>
  MSF_RULE explicit LarsUpdateRule(int64_t tensor, const Given&... given)
      : LarsWithRatio(tensor, given...) {}

  template <class V>
  MSF_RULE void operator()(V& weight, V& grad, V& velocity) const {
    lars.scale(grad, weight, grad, ratio);
    lars.momentum.descend(weight, grad, velocity, lars.lr);
  }
};

}  // namespace msf
