"""A LARS step with momentum for many tensors, in one op."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, ops

from mindspore_fused._runtime import Choice, Kernel, choose, dispatch, staged, without_amp
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._precision import (
    assign,
    cast,
    compute_dtype,
    is_empty,
    scalar_as,
    setting,
)

_NESTEROV, _USE_CLIP, _SKIP_ZERO_NORM, _DECAY_IN_NORM = 1, 2, 4, 8  # As in csrc/core/lars_rule.h.


def lars_update(
    params: Sequence[Parameter],
    grads: Sequence[Tensor],
    velocities: Sequence[Parameter],
    lr: float | Tensor | Sequence[float | Tensor],
    *,
    momentum: float | Tensor = 0.9,
    weight_decay: float | Tensor | Sequence[float | Tensor] = 0.0,
    coefficient: float = 0.001,
    epsilon: float = 1e-5,
    adapt: bool | Sequence[bool] = True,
    loss_scale: float | Tensor = 1.0,
    nesterov: bool = False,
    use_clip: bool = False,
    skip_zero_norm: bool = False,
    decay_in_norm: bool = False,
) -> None:
    """In place, for each weight `w` with gradient `g = grad / loss_scale` and velocity `v`:

        ratio = coefficient * |w| / (|g| + weight_decay * |w| + epsilon)
        v = momentum * v + ratio * (g + weight_decay * w)
        w -= lr * v

    `lr`, `weight_decay` and `adapt` are one value, or one per tensor. A tensor that does not adapt
    gets a ratio of 1 and no decay.
    """
    flags = lars_flags(nesterov, use_clip, skip_zero_norm, decay_in_norm)
    settings = (momentum, 0.0, coefficient, epsilon, loss_scale)
    lars_step(params, grads, velocities, adapt, lr, weight_decay, settings, flags)


def lars_step(
    params: Sequence[Parameter],
    grads: Sequence[Tensor],
    velocities: Sequence[Parameter],
    adapt: Any,
    lr: Any,
    weight_decay: Any,
    settings: tuple[Any, ...],
    flags: int,
) -> None:
    """`settings` holds momentum, dampening, coefficient, epsilon and loss_scale."""
    op = _plan(params, grads, velocities)
    chosen = _adapt(adapt, len(params))
    values = without_amp(_kernel_settings, len(params), lr, weight_decay, settings)
    dispatch(op, _fallback, chosen, *params, *grads, *velocities, *values, flags)


@staged
def lars_flags(nesterov: Any, use_clip: Any, skip_zero_norm: Any, decay_in_norm: Any) -> int:
    return (
        check.flag("nesterov", nesterov) * _NESTEROV
        + check.flag("use_clip", use_clip) * _USE_CLIP
        + check.flag("skip_zero_norm", skip_zero_norm) * _SKIP_ZERO_NORM
        + check.flag("decay_in_norm", decay_in_norm) * _DECAY_IN_NORM
    )


@staged
def _plan(params: Any, grads: Any, velocities: Any) -> Choice:
    for name, tensors in (("params", params), ("grads", grads), ("velocities", velocities)):
        check.require_list(name, tensors)
        check.require_floats(name, tensors)
        check.require_same_shapes(name, tensors, "params", params)
    if not params:
        raise ValueError("params must hold at least one Parameter")
    check.require_targets(params=params, velocities=velocities)
    return choose(_kernel(len(params)), (*params, *grads, *velocities))


@cache
def _kernel(count: int) -> Kernel:
    written, read = (True,) * count, (False,) * count
    writes = (False, *written, *read, *written, *[False] * 8)
    return Kernel("LarsUpdate", lambda *_: ms.float32, writes=writes, host_outputs=lambda *_: (None,))


@lru_cache(maxsize=64)
def _vector(values: tuple[float, ...]) -> Tensor:
    return Tensor(np.array(values, np.float32))


def _require_length(name: str, length: int, count: int) -> None:
    if length != count:
        raise ValueError(f"{name} has {length} values, but params has {count} tensors")


@staged
def _adapt(adapt: Any, count: int) -> Tensor:
    if not isinstance(adapt, (tuple, list)):
        return _vector((check.flag("adapt", adapt),) * count)
    _require_length("adapt", len(adapt), count)
    return _vector(tuple(check.flag("adapt", value) for value in adapt))


@staged
def _checked_per_tensor(name: str, given: Any, count: int) -> float | Tensor | None:
    """The constant that `given` stands for, or None if it holds a Tensor."""
    if isinstance(given, (tuple, list)):
        _require_length(name, len(given), count)
        values = tuple(check.scalar(name, value) for value in given)
        return None if None in values else _vector(values)
    if isinstance(given, check.TENSORS) and len(given.shape) == 1 and given.shape[0] != 1:
        check.require_float(name, given)
        _require_length(name, given.shape[0], count)
        return None
    return check.scalar(name, given)


@staged
def _checked_settings(settings: tuple[Any, ...]) -> tuple[float | None, ...]:
    momentum, dampening, coefficient, epsilon, loss_scale = settings
    return (
        check.scalar("momentum", momentum),
        check.scalar("dampening", dampening),
        check.scalar("coefficient", coefficient),
        check.scalar("epsilon", epsilon),
        check.positive_scalar("loss_scale", loss_scale),
    )


_for_each = ops.HyperMap()


def _float32_scalar(value: float | Tensor) -> Tensor:
    return scalar_as(value, ms.float32)


def _per_tensor(name: str, given: Any, count: int) -> float | Tensor:
    constant = _checked_per_tensor(name, given, count)
    if constant is None and isinstance(given, (tuple, list)):
        return ops.stack(_for_each(_float32_scalar, given))
    return setting(constant, given)


def _kernel_settings(count: int, lr: Any, decay: Any, settings: tuple[Any, ...]) -> tuple[Any, ...]:
    constants = _checked_settings(settings)
    shared = [setting(constants[i], settings[i]) for i in range(len(settings))]
    return (_per_tensor("lr", lr, count), _per_tensor("weight_decay", decay, count), *shared)


def _one_each(value: float | Tensor, count: int) -> tuple[Any, ...]:
    if isinstance(value, Tensor) and value.size > 1:
        return tuple(ops.unstack(value))
    return (value,) * count


def _fallback(adapt: Tensor, *args: Any) -> None:
    n = adapt.shape[0]
    lists = (args[:n], args[n : 2 * n], args[2 * n : 3 * n])
    per_tensor = (_one_each(adapt, n), _one_each(args[3 * n], n), _one_each(args[3 * n + 1], n))
    _for_each(partial(_step_one, args[3 * n + 2 : -1], args[-1]), *lists, *per_tensor)


def _norm(x: Tensor) -> Tensor:
    return ops.sqrt((x * x).sum())


def _adapted(
    w: Tensor, g: Tensor, lr: Tensor, decay: Tensor, coefficient: Tensor, epsilon: Tensor, flags: int
) -> Tensor:
    zero, one = scalar_as(0.0, w.dtype), scalar_as(1.0, w.dtype)
    decayed, w_norm = g + decay * w, _norm(w)
    g_norm = _norm(decayed if flags & _DECAY_IN_NORM else g)
    divisor = (g_norm if flags & _DECAY_IN_NORM else g_norm + decay * w_norm) + epsilon
    ratio = ops.select(divisor == 0, zero, coefficient * w_norm / divisor)
    if flags & _SKIP_ZERO_NORM:
        ratio = ops.select(ops.logical_or(w_norm == 0, g_norm == 0), one, ratio)
    if flags & _USE_CLIP:
        ratio = ops.select(ratio == 0, zero, ops.select(ratio >= lr, one, ratio / lr))
    return ratio * decayed


def _step_one(
    settings: tuple[Any, ...],
    flags: int,
    param: Parameter,
    grad: Tensor,
    velocity: Parameter,
    adapt: Tensor,
    lr: float | Tensor,
    decay: float | Tensor,
) -> bool:
    if is_empty(param):
        return True
    dtype = compute_dtype(param, grad, velocity)
    momentum, dampening, coefficient, epsilon, loss_scale = [scalar_as(s, dtype) for s in settings]
    rate = scalar_as(lr, dtype)
    w, g = cast(param, dtype), cast(grad, dtype) / loss_scale
    adapted = _adapted(w, g, rate, scalar_as(decay, dtype), coefficient, epsilon, flags)
    g = ops.select(adapt.reshape(()) != 0, adapted, g)
    v = cast(velocity, dtype) * momentum + g * (1 - dampening)
    assign(velocity, v)
    assign(param, w - rate * (g + v * momentum if flags & _NESTEROV else v))
    return True
