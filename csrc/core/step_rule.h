// A whole optimizer step for one element: the gradient's scale, the optimizer, and the EMA.
//
// Both families start from  g = grad * grad_scale + weight_decay * w,  where grad_scale undoes the
// loss scale and clips, and end with  shadow += ema_rate * (w - shadow).
#pragma once

#include "core/lars_rule.h"

namespace msf {

// What each rule here reads. Construct it only where the settings' memory can be read.
struct Step {
  bool is_taken;
  float lr, decay, grad_scale, ema_rate;

  template <class Settings>
  MSF_RULE Step(int64_t tensor, const Settings& s)
      : is_taken(value_of(s.is_taken) != 0),
        lr(value_of(s.lr, tensor)),
        decay(value_of(s.weight_decay, tensor)),
        grad_scale(value_of(s.grad_scale)),
        ema_rate(is_given(s.ema_rate) ? value_of(s.ema_rate) : 0) {}

  template <class V>
  MSF_RULE void scale_and_decay(V& grad, const V& weight) const {
    grad *= grad_scale;
    if (decay != 0) grad += weight * decay;
  }
};

// 1 - beta^step, or 1 for a step of 0. It squares in terms of rate = 1 - beta, which float32 holds
// far better. MindSpore's expm1 is too coarse for this, and Ascend's scalar unit has none.
MSF_RULE float bias_correction(float rate, float step) {
  if (!(step >= 1)) return 1;
  float total = 0;
  for (int32_t bits = step < 0x1p30f ? static_cast<int32_t>(step) : 1 << 30; bits > 0; bits /= 2) {
    if (bits % 2) total += rate * (1 - total);
    rate *= 2 - rate;
  }
  return total;
}

// Adam (Kingma and Ba, 2015), and with decoupled_decay AdamW (Loshchilov and Hutter, 2019):
//
//   m         += rate1 * (g - m),  where a rate is 1 - beta
//   v         += rate2 * (g * g - v)
//   direction  = gain * m' / (sqrt(v') + epsilon) + decoupled_decay * w
//
// m' and v' are divided by their bias corrections. nn.Adam gives its own correction as the gain.
struct Adam : Step {
  float decoupled_decay, rate1, rate2, epsilon, m_factor, v_factor;

  template <class Settings>
  MSF_RULE Adam(int64_t tensor, const Settings& s)
      : Step(tensor, s),
        decoupled_decay(value_of(s.decoupled_decay, tensor)),
        rate1(value_of(s.rate1, tensor)),
        rate2(value_of(s.rate2, tensor)),
        epsilon(value_of(s.epsilon, tensor)),
        m_factor(value_of(s.gain) / bias_correction(rate1, value_of(s.step))),
        v_factor(1 / bias_correction(rate2, value_of(s.step))) {}

  // Moves the moments, and leaves the direction in `g`.
  template <class V>
  MSF_RULE void direction(const V& weight, V& g, V& m, V& v) const {
    scale_and_decay(g, weight);
    m *= 1 - rate1;
    m += g * rate1;
    g *= g;
    v *= 1 - rate2;
    v += g * rate2;
    g = v * v_factor;
    take_root(g);
    g += epsilon;
    g = m / g;
    g *= m_factor;
    if (decoupled_decay != 0) g += weight * decoupled_decay;
  }
};

// LAMB (You and others, 2020): ratio = |w| / |direction|, or 1 if either is 0. This pass stores
// nothing, so AdamRule works the direction out again.
struct LambNorms : Operands<kRead, kRead, kRead, kRead> {
  Adam adam;

  template <class Settings>
  MSF_RULE LambNorms(int64_t tensor, const Settings& settings) : adam(tensor, settings) {}

  MSF_RULE bool acts() const { return adam.is_taken; }

  template <class V>
  MSF_RULE void operator()(const V& weight, V& grad, V& m, V& v) const {
    adam.direction(weight, grad, m, v);
  }

  template <class Real>
  MSF_RULE float trust_ratio(Real weight_norm, Real direction_norm) const {
    if (weight_norm == 0 || direction_norm == 0) return 1;
    return static_cast<float>(weight_norm / direction_norm);
  }
};

// w -= lr * ratio * direction.
struct AdamRule : Operands<kUpdated, kRead, kUpdated, kUpdated, kUpdated> {
  Adam adam;
  float ratio;

  template <class Settings, class Ratios>
  MSF_RULE AdamRule(int64_t tensor, const Settings& settings, const Ratios& ratios)
      : adam(tensor, settings), ratio(ratios[tensor]) {}

  MSF_RULE bool acts() const { return adam.is_taken; }
  MSF_RULE bool uses(int operand) const { return operand < kCount - 1 || adam.ema_rate != 0; }

  template <class V>
  MSF_RULE void operator()(V& weight, V& grad, V& m, V& v, V& shadow) const {
    adam.direction(weight, grad, m, v);
    weight += grad * (-adam.lr * ratio);
    if (adam.ema_rate != 0) follow(shadow, weight, adam.ema_rate, /*scratch=*/grad);
  }
};

// The trust ratio of lars_rule.h, for a gradient that grad_scale has scaled.
struct LarsStepNorms : Operands<kRead, kRead> {
  Step step;
  bool adapts;
  LarsTrust trust;

  template <class Settings>
  MSF_RULE LarsStepNorms(int64_t tensor, const Settings& s)
      : step(tensor, s),
        adapts(value_of(s.adapt, tensor) != 0),
        trust{value_of(s.coefficient), value_of(s.epsilon, tensor), value_of(s.flags)} {}

  MSF_RULE bool acts() const { return step.is_taken && adapts; }

  template <class V>
  MSF_RULE void operator()(const V& weight, V& grad) const {
    grad *= step.grad_scale;
    if (trust.flags & kDecayInNorm) grad += weight * step.decay;
  }

  template <class Real>
  MSF_RULE float trust_ratio(Real weight_norm, Real grad_norm) const {
    return trust.ratio(weight_norm, grad_norm, step.decay, step.lr);
  }
};

// SGD with momentum, on ratio * g.
struct MomentumRule : Operands<kUpdated, kRead, kUpdated, kUpdated> {
  Step step;
  Momentum momentum;
  float ratio;

  template <class Settings, class Ratios>
  MSF_RULE MomentumRule(int64_t tensor, const Settings& settings, const Ratios& ratios)
      : step(tensor, settings), momentum(settings), ratio(ratios[tensor]) {}

  MSF_RULE bool acts() const { return step.is_taken; }
  MSF_RULE bool uses(int operand) const { return operand < kCount - 1 || step.ema_rate != 0; }

  template <class V>
  MSF_RULE void operator()(V& weight, V& grad, V& velocity, V& shadow) const {
    step.scale_and_decay(grad, weight);
    grad *= ratio;
    momentum.descend(weight, grad, velocity, step.lr);
    if (step.ema_rate != 0) follow(shadow, weight, step.ema_rate, /*scratch=*/grad);
  }
};

}  // namespace msf
