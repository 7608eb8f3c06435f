"""The optimizer steps in MindSpore's own ops. csrc/core/step_rule.h has the formulas."""

from __future__ import annotations

from functools import partial
from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor, ops

from mindspore_fused._runtime import staged
from mindspore_fused.ops._ema import fallback_average
from mindspore_fused.ops._lars_fallback import lars_gradient, norm, one_each, with_momentum
from mindspore_fused.ops._precision import cast, scalar_as

_for_each = ops.HyperMap()


def fallback_step(name: str, has_ema: bool, lists: Any, settings: Any) -> None:
    step = _adam_step if name in ("AdamStep", "LambStep") else _momentum_step
    has_trust = name in ("LambStep", "LarsStep")
    if has_ema:
        ema_rate, is_taken = _scalar(settings[0]), _scalar(settings[2])
        step(has_trust, lists[:-1], *settings[1:])
        fallback_average(lists[-1], lists[0], ema_rate * is_taken)
    else:
        step(has_trust, lists, *settings)


def _scalar(value: float | Tensor) -> Tensor:
    return scalar_as(value, ms.float32)


def _for_each_tensor(rule: Any, own_settings: Any, lists: Any) -> Any:
    count = len(lists[0])
    each = [one_each(setting, count) for setting in own_settings]
    return _for_each(rule, *each, *[tuple(tensors) for tensors in lists])


def _adam_step(has_trust: bool, lists: Any, grad_scale: Any, is_taken: Any, *rest: Any) -> Any:
    rate1, rate2, epsilon, step, gain = rest[3:]
    m_factor = _scalar(gain) / _bias_correction(rate1, step)
    own = (*rest[:3], rate1, rate2, epsilon, m_factor, 1 / _bias_correction(rate2, step))
    rule = partial(_adam, has_trust, _scalar(grad_scale), _scalar(is_taken) != 0)
    return _for_each_tensor(rule, own, lists)


@staged
def _most_bits(step: Any) -> int:
    return int(step).bit_length() if isinstance(step, float) and step < 2**24 else 24


def _bias_correction(given_rate: float | Tensor, step: float | Tensor) -> Tensor:
    """By squaring, as the kernels do. Past 2**24 steps float32 counts no further."""
    rate = given_rate if isinstance(given_rate, Tensor) else _scalar(given_rate)
    total, bits = rate * 0, ops.minimum(_scalar(step), _scalar(2.0**24 - 1))
    for _ in range(_most_bits(step)):
        half = ops.floor(bits / 2)
        total = total + (bits - 2 * half) * rate * (1 - total)
        rate, bits = rate * (2 - rate), half
    return ops.select(_scalar(step) >= 1, total, total * 0 + 1)


def _momentum_step(has_trust: bool, lists: Any, grad_scale: Any, is_taken: Any, *rest: Any) -> Any:
    lr, decay, momentum, dampening, flags = rest[:5]
    adapt, coefficient, epsilon = rest[5:] if has_trust else (0.0, 0.0, 0.0)
    shared = (has_trust, _scalar(momentum), _scalar(dampening), flags, coefficient)
    rule = partial(_momentum, shared, _scalar(grad_scale), _scalar(is_taken) != 0)
    return _for_each_tensor(rule, (lr, decay, adapt, epsilon), lists)


def _keep(is_taken: Tensor, target: Parameter, value: Tensor) -> None:
    ops.assign(target, ops.select(is_taken, value, target))


def _plus_decay(x: Tensor, decay: Any, w: Tensor) -> Tensor:
    """Without decay, an infinite weight adds nothing."""
    return ops.select(_scalar(decay) == 0, x, x + _scalar(decay) * w)


def _adam(
    has_trust: bool,
    grad_scale: Tensor,
    is_taken: Tensor,
    lr: Any,
    decay: Any,
    decoupled_decay: Any,
    rate1: Any,
    rate2: Any,
    epsilon: Any,
    m_factor: Tensor,
    v_factor: Tensor,
    w: Parameter,
    grad: Tensor,
    moment1: Parameter,
    moment2: Parameter,
) -> bool:
    g = _plus_decay(cast(grad, ms.float32) * grad_scale, decay, w)
    m = moment1 * (1 - _scalar(rate1)) + g * _scalar(rate1)
    v = moment2 * (1 - _scalar(rate2)) + g * g * _scalar(rate2)
    direction = m / (ops.sqrt(v * _scalar(v_factor)) + _scalar(epsilon)) * _scalar(m_factor)
    direction, rate = _plus_decay(direction, decoupled_decay, w), _scalar(lr)
    if has_trust:
        w_norm, step_norm = norm(w), norm(direction)
        is_zero = ops.logical_or(w_norm == 0, step_norm == 0)
        rate = ops.select(is_zero, rate, rate * (w_norm / step_norm))
    _keep(is_taken, moment1, m)
    _keep(is_taken, moment2, v)
    _keep(is_taken, w, w - rate * direction)
    return True


def _momentum(
    shared: tuple[Any, ...],
    grad_scale: Tensor,
    is_taken: Tensor,
    lr: Any,
    decay: Any,
    adapt: Any,
    epsilon: Any,
    w: Parameter,
    grad: Tensor,
    velocity: Parameter,
) -> bool:
    has_trust, momentum, dampening, flags, coefficient = shared
    scaled = cast(grad, ms.float32) * grad_scale
    g = _plus_decay(scaled, decay, w)
    if has_trust:
        adapts = _scalar(adapt)
        adapted = lars_gradient((coefficient, epsilon, 1.0), flags, adapts, lr, decay, w, scaled)
        g = ops.select(adapts != 0, adapted, g)
    direction, v = with_momentum(g, velocity, momentum, dampening, flags)
    _keep(is_taken, velocity, v)
    _keep(is_taken, w, w - _scalar(lr) * direction)
    return True
