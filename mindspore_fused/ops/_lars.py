"""A LARS step with momentum for many tensors, in one op."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, ops

from mindspore_fused._runtime import (
    Choice,
    Kernel,
    choose,
    dispatch,
    empty_on_host,
    leaf_for_rewriting,
    staged,
    without_amp,
)
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._precision import (
    assign,
    cast,
    compute_dtype,
    is_empty,
    scalar_as,
    setting,
)

_NESTEROV, _USE_CLIP, _SKIP_ZERO_NORM, _DECAY_IN_NORM = 1, 2, 4, 8  # As in csrc/core/options.h.


@leaf_for_rewriting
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


def lars_scale(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    adapt: Any,
    lr: Any,
    weight_decay: Any,
    settings: tuple[Any, ...],
    flags: int,
) -> tuple[Tensor, ...]:
    """The first half of `lars_step`: the gradients that another optimizer steps with."""
    op = _plan_scale(params, grads)
    chosen = _adapt(adapt, len(params))
    values = without_amp(_kernel_settings, len(params), lr, weight_decay, settings)
    scaled = dispatch(op, _scale_fallback, chosen, *params, *grads, *values, flags)
    return tuple(scaled[: len(params)])


@staged
def lars_flags(nesterov: Any, use_clip: Any, skip_zero_norm: Any, decay_in_norm: Any) -> int:
    return (
        check.flag("nesterov", nesterov) * _NESTEROV
        + check.flag("use_clip", use_clip) * _USE_CLIP
        + check.flag("skip_zero_norm", skip_zero_norm) * _SKIP_ZERO_NORM
        + check.flag("decay_in_norm", decay_in_norm) * _DECAY_IN_NORM
    )


def _require_lists(**lists: Any) -> None:
    for name, tensors in lists.items():
        check.require_list(name, tensors)
        check.require_floats(name, tensors)
        check.require_same_shapes(name, tensors, "params", lists["params"])
    if not lists["params"]:
        raise ValueError("params must hold at least one Parameter")


@staged
def _plan(params: Any, grads: Any, velocities: Any) -> Choice:
    _require_lists(params=params, grads=grads, velocities=velocities)
    check.require_targets(params=params, velocities=velocities)
    return choose(_kernel(len(params)), (*params, *grads, *velocities))


@staged
def _plan_scale(params: Any, grads: Any) -> Choice:
    _require_lists(params=params, grads=grads)
    return choose(_scale_kernel(len(params)), (*params, *grads))


@cache
def _kernel(count: int) -> Kernel:
    written, read = (True,) * count, (False,) * count
    writes = (False, *written, *read, *written, *[False] * 8)
    return Kernel(
        "LarsUpdate", lambda *_: ms.float32, writes=writes, host_outputs=lambda *_: (None,)
    )


@cache
def _scale_kernel(count: int) -> Kernel:
    grads = slice(1 + count, 1 + 2 * count)
    return Kernel(
        "LarsScale",
        lambda *dtypes: (*dtypes[grads], ms.float32),
        multi_output=True,
        host_outputs=lambda *args: (*map(empty_on_host, args[grads]), None),
    )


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


def _for_each_tensor(rule: Any, lists: int, adapt: Tensor, args: tuple[Any, ...]) -> Any:
    """Calls `rule` for each tensor, with the arguments of a kernel that takes `lists` lists."""
    n = adapt.shape[0]
    lr, decay, *shared = args[lists * n :]
    tensors = [args[i * n : (i + 1) * n] for i in range(lists)]
    own = (_one_each(adapt, n), _one_each(lr, n), _one_each(decay, n))
    return _for_each(partial(rule, tuple(shared)), *own, *tensors)


def _fallback(adapt: Tensor, *args: Any) -> None:
    _for_each_tensor(_step_one, 3, adapt, args)


def _scale_fallback(adapt: Tensor, *args: Any) -> Any:
    return _for_each_tensor(_scale_one, 2, adapt, args)


def _norm(x: Tensor) -> Tensor:
    return ops.sqrt((x * x).sum())


def _scaled(shared: Any, adapt: Tensor, lr: Any, decay: Any, w: Tensor, grad: Tensor) -> Tensor:
    flags = shared[-1]
    numbers = (0.0, 1.0, lr, decay, *shared[2:-1])
    zero, one, lr, decay, coefficient, epsilon, loss_scale = [
        scalar_as(number, w.dtype) for number in numbers
    ]
    g = cast(grad, w.dtype) / loss_scale
    decayed, w_norm = g + decay * w, _norm(w)
    g_norm = _norm(decayed if flags & _DECAY_IN_NORM else g)
    divisor = (g_norm if flags & _DECAY_IN_NORM else g_norm + decay * w_norm) + epsilon
    ratio = ops.select(divisor == 0, zero, coefficient * w_norm / divisor)
    if flags & _SKIP_ZERO_NORM:
        ratio = ops.select(ops.logical_or(w_norm == 0, g_norm == 0), one, ratio)
    if flags & _USE_CLIP:
        ratio = ops.select(ratio == 0, zero, ops.select(ratio >= lr, one, ratio / lr))
    return ops.select(adapt.reshape(()) != 0, ratio * decayed, g)


def _scale_one(
    shared: Any, adapt: Tensor, lr: Any, decay: Any, param: Tensor, grad: Tensor
) -> Tensor:
    if is_empty(param):
        return grad
    w = cast(param, compute_dtype(param, grad))
    return cast(_scaled(shared, adapt, lr, decay, w, grad), grad.dtype)


def _step_one(
    shared: Any,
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
    momentum, dampening = scalar_as(shared[0], dtype), scalar_as(shared[1], dtype)
    w = cast(param, dtype)
    g = _scaled(shared, adapt, lr, decay, w, grad)
    v = cast(velocity, dtype) * momentum + g * (1 - dampening)
    assign(velocity, v)
    assign(param, w - scalar_as(lr, dtype) * (g + v * momentum if shared[-1] & _NESTEROV else v))
    return True
