"""Clipping of many tensors by their joint norm, in one op."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from mindspore_fused._catalog.clip import CLIP, CLIP_BY_NORM
from mindspore_fused._runtime import (
    Choice,
    Kernel,
    choose,
    count_of,
    dispatch_lists,
    leaf_for_rewriting,
    no_gradient,
    staged,
)
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._global_norm import global_norm, total_dot
from mindspore_fused.ops._list_results import (
    has_0d_in_graph,
    in_groups,
    is_cut,
    shaped_like,
    with_an_axis,
)
from mindspore_fused.ops._precision import (
    LIMIT,
    cast,
    is_empty,
    lists_dtype,
    nan_outside,
    scalar_as,
    setting,
    settings_dtype,
)


@leaf_for_rewriting
def clip_by_global_norm(
    x: Tensor | Sequence[Tensor], clip_norm: float | Tensor = 1.0, use_norm: None = None
) -> Any:
    """Returns each tensor times `clip_norm / max(norm, clip_norm)`, for the norm of them all.

    A tuple or a list gives a tuple, and one Tensor a Tensor. As in stock, `use_norm` must be None.
    """
    if use_norm is not None:
        raise ValueError("use_norm must be None: the norm is always that of x")
    return _clipped((x,), clip_norm)[0] if isinstance(x, Tensor) else _clipped(x, clip_norm)


def _clipped(x: Sequence[Tensor], clip_norm: float | Tensor) -> tuple[Tensor, ...]:
    op, count, constant = _plan(x, clip_norm)
    if has_0d_in_graph(op, x):
        return tuple(_for_each(shaped_like, _clipped(_for_each(with_an_axis, x), clip_norm), x))
    limit = setting(constant, clip_norm, settings_dtype(op, x))
    if op is None or not is_cut(len(x)):
        return tuple(dispatch_lists(op, _fallback, (count,), (x,), (limit,))[: len(x)])
    norm = global_norm(x)

    def clip_part(first: int, stop: int) -> Any:
        part = x[first:stop]
        by_norm, own_count = _plan_by_norm(part)
        results = dispatch_lists(by_norm, _fallback_by_norm, (own_count,), (part,), (norm, limit))
        return results[: len(part)]

    return in_groups(clip_part, 0, len(x))


@staged
def _plan(x: Any, clip_norm: Any) -> tuple[Choice, Tensor, float | None]:
    check.require_some_floats("x", x)
    constant = check.scalar("clip_norm", clip_norm, check.limit)
    return choose(_KERNEL.for_lists_of(len(x)), x), count_of(len(x)), constant


@staged
def _plan_by_norm(x: Any) -> tuple[Choice, Tensor]:
    return choose(_BY_NORM.for_lists_of(len(x)), x), count_of(len(x))


def _ratio(squares: Tensor, limit: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The factor, the norm where it clips, and whether it does."""
    # Choosing before the root keeps the gradient finite at 0, and a NaN visible.
    is_within, one = squares <= ops.stop_gradient(limit * limit), scalar_as(1.0, limit.dtype)
    norm = ops.sqrt(ops.select(is_within, one, squares))
    return ops.select(is_within, one, limit) / norm, norm, ~is_within


_for_each = ops.HyperMap()


def _scaled(factor: Tensor, x: Tensor) -> Tensor:
    return x if is_empty(x) else cast(cast(x, factor.dtype) * factor, x.dtype)


def _clipped_by_squares(x: Sequence[Tensor], squares: Tensor, clip_norm: Any) -> tuple[Tensor, ...]:
    limit = scalar_as(nan_outside(LIMIT, clip_norm), squares.dtype)
    return tuple(_for_each(partial(_scaled, _ratio(squares, limit)[0]), x))


def _fallback(_: Tensor, x: Sequence[Tensor], clip_norm: Any) -> tuple[Tensor, ...]:
    return _clipped_by_squares(x, total_dot(x, x, lists_dtype(x)), clip_norm)


def _fallback_by_norm(
    _: Tensor, x: Sequence[Tensor], norm: Tensor, clip_norm: Any
) -> tuple[Tensor, ...]:
    return _clipped_by_squares(x, norm * norm, clip_norm)


def _input_gradient(factor: Tensor, pull: Tensor, x: Tensor, dy: Tensor) -> Tensor:
    if is_empty(x):
        return x
    return cast((cast(dy, ms.float32) - cast(x, ms.float32) * pull) * factor, x.dtype)


def _limit_gradient(clip_norm: float | Tensor, gradient: Tensor) -> Tensor | None:
    return gradient.reshape(clip_norm.shape) if isinstance(clip_norm, Tensor) else None


def _bprop(*args: Any) -> Any:
    """In pure ops: hardly anyone differentiates through clipping."""
    count, x = args[0], args[1:-3]
    clip_norm, _, gradients = args[-3:]
    dy = gradients[: len(x)]
    factor, norm, clips = _ratio(total_dot(x, x, ms.float32), scalar_as(clip_norm, ms.float32))
    along_x = total_dot(x, dy, ms.float32) * cast(clips, ms.float32) / norm
    dx = _for_each(partial(_input_gradient, factor, along_x / norm), x, dy)
    return (no_gradient(count), *dx, _limit_gradient(clip_norm, along_x))


def _bprop_by_norm(*args: Any) -> Any:
    count, x = args[0], args[1:-4]
    given_norm, clip_norm, _, gradients = args[-4:]
    dy = gradients[: len(x)]
    factor, norm, clips = _ratio(given_norm * given_norm, scalar_as(clip_norm, ms.float32))
    along_x = total_dot(x, dy, ms.float32) * cast(clips, ms.float32) / norm
    dx = _for_each(partial(_scaled, factor), dy)
    return (no_gradient(count), *dx, -along_x * factor, _limit_gradient(clip_norm, along_x))


_KERNEL = Kernel(CLIP, lambda bind: _bprop)
_BY_NORM = Kernel(CLIP_BY_NORM, lambda bind: _bprop_by_norm)
