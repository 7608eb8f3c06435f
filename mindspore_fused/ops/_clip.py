"""Clipping of many tensors by their joint norm, in one op."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, Callable

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from mindspore_fused._runtime import (
    Bind,
    Choice,
    Kernel,
    choose,
    dispatch,
    empty_on_host,
    leaf_for_rewriting,
    no_gradient,
    staged,
    without_amp,
)
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._precision import cast, compute_dtype, is_empty, scalar_as, setting


@leaf_for_rewriting
def clip_by_global_norm(x: Sequence[Tensor], clip_norm: float | Tensor = 1.0) -> tuple[Tensor, ...]:
    """Returns each tensor times `clip_norm / max(norm, clip_norm)`, for the norm of them all."""
    op, count, constant = _plan(x, clip_norm)
    limit = without_amp(setting, constant, clip_norm)
    return tuple(dispatch(op, _fallback, count, *x, limit)[: len(x)])


@staged
def _plan(x: Any, clip_norm: Any) -> tuple[Choice, Tensor, float | None]:
    check.require_list("x", x)
    check.require_floats("x", x)
    if not x:
        raise ValueError("x must hold at least one Tensor")
    constant = check.positive_scalar("clip_norm", clip_norm)
    return choose(_kernel(len(x)), x), _of_length(len(x)), constant


@cache
def _of_length(count: int) -> Tensor:
    """Tells the kernel's shape function how long the list is."""
    return Tensor(np.zeros(count, np.int8))


@cache
def _kernel(count: int) -> Kernel:
    # One per count, because MindSpore lets an op keep the number of outputs that it first had.
    return Kernel(
        "ClipByGlobalNorm",
        lambda _, *dtypes: (*dtypes[:count], ms.float32),
        multi_output=True,
        gradient=_gradient,
        host_outputs=lambda _, *args: (*map(empty_on_host, args[:count]), None),
    )


_for_each = ops.HyperMap()


def _dot(dtype: Any, a: Tensor, b: Tensor) -> Tensor:
    if is_empty(a):
        return scalar_as(0.0, dtype)
    return (cast(a, dtype) * cast(b, dtype)).sum()


def _total_dot(a: Sequence[Tensor], b: Sequence[Tensor], dtype: Any) -> Tensor:
    return ops.stack(_for_each(partial(_dot, dtype), a, b)).sum()


def _scaled(factor: Tensor, x: Tensor) -> Tensor:
    return x if is_empty(x) else cast(cast(x, factor.dtype) * factor, x.dtype)


def _norm_or_limit(x: Sequence[Tensor], limit: Tensor) -> Tensor:
    squares, floor = _total_dot(x, x, limit.dtype), limit * limit
    # Choosing before the root keeps the gradient finite at 0, and a NaN visible.
    is_within = squares <= floor
    return ops.select(is_within, limit, ops.sqrt(ops.select(is_within, floor, squares)))


def _fallback(_: Tensor, *args: Any) -> tuple[Tensor, ...]:
    x = args[:-1]
    limit = scalar_as(args[-1], compute_dtype(*x))
    return tuple(_for_each(partial(_scaled, limit / _norm_or_limit(x, limit)), x))


def _input_gradient(factor: Tensor, pull: Tensor, x: Tensor, dy: Tensor) -> Tensor:
    if is_empty(x):
        return x
    return cast((cast(dy, ms.float32) - cast(x, ms.float32) * pull) * factor, x.dtype)


def _bprop(*args: Any) -> Any:
    x, limit, dy = args[1:-3], scalar_as(args[-3], ms.float32), args[-1][:-1]
    norm = _norm_or_limit(x, limit)
    along_x = _total_dot(x, dy, ms.float32) * cast(norm > limit, ms.float32) / norm
    dx = _for_each(partial(_input_gradient, limit / norm, along_x / norm), x, dy)
    dlimit = along_x.reshape(args[-3].shape) if isinstance(args[-3], Tensor) else None
    return (no_gradient(args[0]), *dx, dlimit)


def _gradient(_: Bind) -> Callable[..., Any]:
    """In pure ops: hardly anyone differentiates through clipping."""
    return _bprop
