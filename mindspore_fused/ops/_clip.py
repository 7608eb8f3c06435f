"""Clipping of many tensors by their joint norm, in one op."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from mindspore_fused._catalog.clip import CLIP
from mindspore_fused._runtime import (
    Choice,
    Kernel,
    choose,
    count_of,
    dispatch,
    leaf_for_rewriting,
    no_gradient,
    staged,
    without_amp,
)
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._global_norm import total_dot
from mindspore_fused.ops._precision import cast, compute_dtype, is_empty, scalar_as, setting


@leaf_for_rewriting
def clip_by_global_norm(x: Sequence[Tensor], clip_norm: float | Tensor = 1.0) -> tuple[Tensor, ...]:
    """Returns each tensor times `clip_norm / max(norm, clip_norm)`, for the norm of them all."""
    op, count, constant = _plan(x, clip_norm)
    limit = without_amp(setting, constant, clip_norm)
    return tuple(dispatch(op, _fallback, count, *x, limit)[: len(x)])


@staged
def _plan(x: Any, clip_norm: Any) -> tuple[Choice, Tensor, float | None]:
    check.require_some_floats("x", x)
    constant = check.positive_scalar("clip_norm", clip_norm)
    return choose(_KERNEL.for_lists_of(len(x)), x), count_of(len(x)), constant


def _norm_or_limit(x: Sequence[Tensor], limit: Tensor) -> Tensor:
    squares, floor = total_dot(x, x, limit.dtype), limit * limit
    # Choosing before the root keeps the gradient finite at 0, and a NaN visible.
    is_within = squares <= floor
    return ops.select(is_within, limit, ops.sqrt(ops.select(is_within, floor, squares)))


_for_each = ops.HyperMap()


def _scaled(factor: Tensor, x: Tensor) -> Tensor:
    return x if is_empty(x) else cast(cast(x, factor.dtype) * factor, x.dtype)


def _fallback(_: Tensor, *args: Any) -> tuple[Tensor, ...]:
    x, clip_norm = args[:-1], args[-1]
    limit = scalar_as(clip_norm, compute_dtype(*x))
    return tuple(_for_each(partial(_scaled, limit / _norm_or_limit(x, limit)), x))


def _input_gradient(factor: Tensor, pull: Tensor, x: Tensor, dy: Tensor) -> Tensor:
    if is_empty(x):
        return x
    return cast((cast(dy, ms.float32) - cast(x, ms.float32) * pull) * factor, x.dtype)


def _bprop(*args: Any) -> Any:
    """In pure ops: hardly anyone differentiates through clipping."""
    count, x = args[0], args[1:-3]
    clip_norm, _, gradients = args[-3:]
    limit, dy = scalar_as(clip_norm, ms.float32), gradients[: len(x)]
    norm = _norm_or_limit(x, limit)
    along_x = total_dot(x, dy, ms.float32) * cast(norm > limit, ms.float32) / norm
    dx = _for_each(partial(_input_gradient, limit / norm, along_x / norm), x, dy)
    dlimit = along_x.reshape(clip_norm.shape) if isinstance(clip_norm, Tensor) else None
    return (no_gradient(count), *dx, dlimit)


_KERNEL = Kernel(CLIP, lambda bind: _bprop)
