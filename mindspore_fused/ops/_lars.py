"""A LARS step with momentum for many tensors, in one op."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, ops

from mindspore_fused._catalog.lars import (
    DECAY_IN_NORM,
    LARS_SCALE,
    LARS_UPDATE,
    NESTEROV,
    SKIP_ZERO_NORM,
    USE_CLIP,
)
from mindspore_fused._runtime import (
    Choice,
    Kernel,
    choose,
    dispatch,
    leaf_for_rewriting,
    staged,
    without_amp,
)
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._lars_fallback import fallback_scale, fallback_update
from mindspore_fused.ops._precision import scalar_as, setting

_UPDATE, _SCALE = Kernel(LARS_UPDATE), Kernel(LARS_SCALE)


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
    dampening = 0.0
    settings = (lr, weight_decay, momentum, dampening, coefficient, epsilon, loss_scale, flags)
    lars_step(params, grads, velocities, adapt, *settings)


def lars_step(
    params: Sequence[Parameter],
    grads: Sequence[Tensor],
    velocities: Sequence[Parameter],
    adapt: Any,
    *settings: Any,
) -> None:
    """`settings` are those of LARS_UPDATE, in its order, as a user gave them."""
    op, count = _plan(params, grads, velocities), len(params)
    chosen, checked = _adapt(adapt, count), without_amp(_kernel_settings, count, *settings)
    dispatch(op, fallback_update, chosen, *params, *grads, *velocities, *checked)


def lars_scale(
    params: Sequence[Tensor], grads: Sequence[Tensor], adapt: Any, *settings: Any
) -> tuple[Tensor, ...]:
    """The first half of `lars_step`: the gradients that another optimizer steps with."""
    op, count = _plan_scale(params, grads), len(params)
    chosen, checked = _adapt(adapt, count), without_amp(_kernel_settings, count, *settings)
    return tuple(dispatch(op, fallback_scale, chosen, *params, *grads, *checked)[:count])


@staged
def lars_flags(nesterov: Any, use_clip: Any, skip_zero_norm: Any, decay_in_norm: Any) -> int:
    return (
        check.flag("nesterov", nesterov) * NESTEROV
        + check.flag("use_clip", use_clip) * USE_CLIP
        + check.flag("skip_zero_norm", skip_zero_norm) * SKIP_ZERO_NORM
        + check.flag("decay_in_norm", decay_in_norm) * DECAY_IN_NORM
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
    return choose(_UPDATE.for_lists_of(len(params)), (*params, *grads, *velocities))


@staged
def _plan_scale(params: Any, grads: Any) -> Choice:
    _require_lists(params=params, grads=grads)
    return choose(_SCALE.for_lists_of(len(params)), (*params, *grads))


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


_checked_scalar, _checked_positive = staged(check.scalar), staged(check.positive_scalar)
_for_each = ops.HyperMap()


def _float32_scalar(value: float | Tensor) -> Tensor:
    return scalar_as(value, ms.float32)


def _per_tensor(name: str, given: Any, count: int) -> float | Tensor:
    constant = _checked_per_tensor(name, given, count)
    if constant is None and isinstance(given, (tuple, list)):
        return ops.stack(_for_each(_float32_scalar, given))
    return setting(constant, given)


def _scalar(name: str, given: Any) -> float | Tensor:
    return setting(_checked_scalar(name, given), given)


def _kernel_settings(
    count: int,
    lr: Any,
    weight_decay: Any,
    momentum: Any,
    dampening: Any,
    coefficient: Any,
    epsilon: Any,
    loss_scale: Any,
    flags: int,
) -> tuple[Any, ...]:
    return (
        _per_tensor("lr", lr, count),
        _per_tensor("weight_decay", weight_decay, count),
        _scalar("momentum", momentum),
        _scalar("dampening", dampening),
        _scalar("coefficient", coefficient),
        _scalar("epsilon", epsilon),
        setting(_checked_positive("loss_scale", loss_scale), loss_scale),
        flags,
    )
