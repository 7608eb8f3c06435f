"""A LARS step with momentum for many tensors, in one op."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor, ops

from mindspore_fused._catalog.lars import (
    DECAY_IN_NORM,
    KEEP_IDLE_VELOCITY,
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
    dispatch_lists,
    leaf_for_rewriting,
    staged,
    without_amp,
)
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._lars_fallback import fallback_scale, fallback_update
from mindspore_fused.ops._list_results import has_0d_in_graph, in_groups, shaped_like, with_an_axis
from mindspore_fused.ops._precision import scalar_as, setting, settings_dtype
from mindspore_fused.ops._slices import rows_between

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
    checked = _checked(count, settings_dtype(op, params, grads), *settings)
    lists = (params, grads, velocities)
    dispatch_lists(op, fallback_update, (_adapt(adapt, count),), lists, checked)


def lars_scale(
    params: Sequence[Tensor], grads: Sequence[Tensor], adapt: Any, *settings: Any
) -> tuple[Tensor, ...]:
    """The first half of `lars_step`: the gradients that another optimizer steps with."""
    _require_lists_to_scale(params, grads)

    def scale(first: int, stop: int) -> Any:
        own = [_part(values, first, stop) for values in settings[:2]]
        chosen = _adapt(_part(adapt, first, stop), stop - first)
        return _scaled(params[first:stop], grads[first:stop], chosen, (*own, *settings[2:]))

    return in_groups(scale, 0, len(params))


def _scaled(params: Sequence[Tensor], grads: Sequence[Tensor], adapt: Tensor, settings: Any) -> Any:
    op, count = _plan_scale(params, grads), len(params)
    if has_0d_in_graph(op, params):
        lists = [_for_each(with_an_axis, tensors) for tensors in (params, grads)]
        return _for_each(shaped_like, _scaled(lists[0], lists[1], adapt, settings), grads)
    checked = _checked(count, settings_dtype(op, params, grads), *settings)
    return dispatch_lists(op, fallback_scale, (adapt,), (params, grads), checked)[:count]


def _part(values: Any, first: int, stop: int) -> Any:
    """Of a setting that is one value, or one per tensor."""
    if isinstance(values, (tuple, list)):
        return values[first:stop]
    is_longer = isinstance(values, Tensor) and values.size > stop - first
    return rows_between(values, first, stop) if is_longer else values


@staged
def lars_flags(
    nesterov: Any,
    use_clip: Any,
    skip_zero_norm: Any,
    decay_in_norm: Any,
    keep_idle_velocity: bool = False,
) -> int:
    return (
        check.flag("nesterov", nesterov) * NESTEROV
        + check.flag("use_clip", use_clip) * USE_CLIP
        + check.flag("skip_zero_norm", skip_zero_norm) * SKIP_ZERO_NORM
        + check.flag("decay_in_norm", decay_in_norm) * DECAY_IN_NORM
        + keep_idle_velocity * KEEP_IDLE_VELOCITY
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
def _require_lists_to_scale(params: Any, grads: Any) -> None:
    _require_lists(params=params, grads=grads)


@staged
def _plan_scale(params: Any, grads: Any) -> Choice:
    return choose(_SCALE.for_lists_of(len(params)), (*params, *grads))


@lru_cache(maxsize=64)
def _vector(values: tuple[float, ...], dtype: Any = ms.float32) -> Tensor:
    return Tensor(values, dtype)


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
def _checked_per_tensor(name: str, given: Any, count: int, dtype: Any) -> float | Tensor | None:
    """The constant that `given` stands for, or None if it holds a Tensor."""
    if isinstance(given, (tuple, list)):
        _require_length(name, len(given), count)
        values = tuple(check.scalar(name, value) for value in given)
        return None if None in values else _vector(values, dtype)
    if isinstance(given, check.TENSORS) and len(given.shape) == 1 and given.shape[0] != 1:
        check.require_float(name, given)
        _require_length(name, given.shape[0], count)
        check.require_in_range(name, given, check.number)
        return None
    return check.scalar(name, given)


@staged
def _checked_scalar(name: str, given: Any) -> float | None:
    return check.scalar(name, given, check.divisor if name == "loss_scale" else check.number)


_for_each = ops.HyperMap()


def _as_scalar(dtype: Any, value: float | Tensor) -> Tensor:
    return scalar_as(value, dtype)


def _stacked(values: Sequence[float | Tensor], dtype: Any) -> Tensor:
    return ops.stack(_for_each(partial(_as_scalar, dtype), values))


def _per_tensor(name: str, given: Any, count: int, dtype: Any) -> float | Tensor:
    constant = _checked_per_tensor(name, given, count, dtype)
    if constant is None and isinstance(given, (tuple, list)):
        return without_amp(_stacked, given, dtype)
    return setting(constant, given, dtype)


def _scalar(name: str, given: Any, dtype: Any) -> float | Tensor:
    return setting(_checked_scalar(name, given), given, dtype)


def _checked(
    count: int,
    dtype: Any,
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
        _per_tensor("lr", lr, count, dtype),
        _per_tensor("weight_decay", weight_decay, count, dtype),
        _scalar("momentum", momentum, dtype),
        _scalar("dampening", dampening, dtype),
        _scalar("coefficient", coefficient, dtype),
        _scalar("epsilon", epsilon, dtype),
        _scalar("loss_scale", loss_scale, dtype),
        flags,
    )
