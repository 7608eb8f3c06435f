"""LARS in MindSpore's own ops. csrc/core/lars_rule.h has the formulas."""

from __future__ import annotations

from functools import partial
from typing import Any

from mindspore import Parameter, Tensor, ops

from mindspore_fused._catalog.lars import (
    DECAY_IN_NORM,
    KEEP_IDLE_VELOCITY,
    NESTEROV,
    SKIP_ZERO_NORM,
    USE_CLIP,
)
from mindspore_fused.ops._precision import (
    AMOUNT,
    DIVISOR,
    assign,
    cast,
    compute_dtype,
    is_empty,
    nan_outside,
    scalar_as,
    total,
)

_for_each = ops.HyperMap()


def one_each(value: float | Tensor, count: int) -> tuple[Any, ...]:
    if isinstance(value, Tensor) and value.size > 1:
        return tuple(ops.unstack(value))
    return _repeated(value, count)


def _repeated(value: Any, count: int) -> tuple[Any, ...]:
    """`(value,) * count`, for which a graph would recurse `count` deep."""
    if count < 2:
        return (value,) * count
    half = _repeated(value, count // 2)
    return half + half + (value,) * (count % 2)


def _for_each_tensor(rule: Any, adapt: Tensor, settings: tuple[Any, ...], *lists: Any) -> Any:
    """Calls `rule` for each tensor. `settings` are the kernel's."""
    lr, decay, momentum, dampening, coefficient, epsilon = [
        nan_outside(AMOUNT, amount) for amount in settings[:-2]
    ]
    trust, flags = (coefficient, epsilon, nan_outside(DIVISOR, settings[-2])), settings[-1]
    own = [one_each(setting, adapt.shape[0]) for setting in (adapt, lr, decay)]
    one = partial(rule, momentum, dampening, trust, flags)
    return _for_each(one, *own, *[tuple(tensors) for tensors in lists])


def fallback_update(
    adapt: Tensor, params: Any, grads: Any, velocities: Any, *settings: Any
) -> None:
    _for_each_tensor(_step_one, adapt, settings, params, grads, velocities)


def fallback_scale(adapt: Tensor, params: Any, grads: Any, *settings: Any) -> Any:
    return _for_each_tensor(_scale_one, adapt, settings, params, grads)


def norm(x: Tensor) -> Tensor:
    return ops.sqrt(total(x * x))


def lars_gradient(
    trust: Any, flags: int, adapt: Tensor, lr: Any, decay: Any, w: Tensor, grad: Tensor
) -> Tensor:
    zero, one, lr, decay, coefficient, epsilon, loss_scale = [
        scalar_as(number, w.dtype) for number in (0.0, 1.0, lr, decay, *trust)
    ]
    g = cast(grad, w.dtype) / loss_scale
    decayed, w_norm = g + decay * w, norm(w)
    g_norm = norm(decayed if flags & DECAY_IN_NORM else g)
    divisor = (g_norm if flags & DECAY_IN_NORM else g_norm + decay * w_norm) + epsilon
    ratio = ops.select(divisor == 0, zero, coefficient * w_norm / divisor)
    if flags & SKIP_ZERO_NORM:
        ratio = ops.select(ops.logical_or(w_norm == 0, g_norm == 0), one, ratio)
    if flags & USE_CLIP:
        ratio = ops.select(ratio == 0, zero, ops.select(ratio >= lr, one, ratio / lr))
    return ops.select(adapt.reshape(()) != 0, ratio * decayed, g)


def with_momentum(
    g: Tensor, velocity: Tensor, momentum: Tensor, dampening: Tensor, flags: int
) -> tuple[Tensor, Tensor]:
    """The direction of the step, and the new velocity."""
    v = velocity * momentum + g * (1 - dampening)
    direction = g + v * momentum if flags & NESTEROV else v
    if flags & KEEP_IDLE_VELOCITY:
        is_idle = momentum == 0
        return ops.select(is_idle, g, direction), ops.select(is_idle, velocity, v)
    return direction, v


def _scale_one(
    _momentum: Any,
    _dampening: Any,
    trust: Any,
    flags: int,
    adapt: Tensor,
    lr: Any,
    decay: Any,
    param: Tensor,
    grad: Tensor,
) -> Tensor:
    if is_empty(param):
        return grad
    w = cast(param, compute_dtype(param, grad))
    return cast(lars_gradient(trust, flags, adapt, lr, decay, w, grad), grad.dtype)


def _step_one(
    momentum: Any,
    dampening: Any,
    trust: Any,
    flags: int,
    adapt: Tensor,
    lr: Any,
    decay: Any,
    param: Parameter,
    grad: Tensor,
    velocity: Parameter,
) -> bool:
    if is_empty(param):
        return True
    dtype = compute_dtype(param, grad, velocity)
    momentum, dampening = scalar_as(momentum, dtype), scalar_as(dampening, dtype)
    w = cast(param, dtype)
    g = lars_gradient(trust, flags, adapt, lr, decay, w, grad)
    direction, v = with_momentum(g, cast(velocity, dtype), momentum, dampening, flags)
    assign(velocity, v)
    assign(param, w - scalar_as(lr, dtype) * direction)
    return True
