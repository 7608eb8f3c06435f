"""Casts that the fallbacks share. They compute in float32, as the kernels do."""

from __future__ import annotations

import math
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from mindspore_fused._runtime import Choice, has_leaky_sum, is_eager, staged, without_amp


@staged
def compute_dtype(*tensors: Any) -> Any:
    is_double = any(tensor is not None and tensor.dtype == ms.float64 for tensor in tensors)
    return ms.float64 if is_double else ms.float32


def cast(tensor: Tensor, dtype: Any) -> Tensor:
    return tensor if tensor.dtype == dtype else ops.cast(tensor, dtype)


def rounded(x: Tensor) -> Tensor:
    """The nearest bfloat16 values, in the dtype of `x` and with its gradient.

    By Veltkamp's splitting, because a GPU has no cast to bfloat16 and a graph may drop two casts.
    """
    if x.dtype == ms.bfloat16 or is_empty(x):
        return x
    dtype = compute_dtype(x)
    wide = cast(x, dtype)
    # Scaled down where the split would overflow. Eight bits remain of the dtype's 24 or 53.
    shift = 2.0**45 if dtype == ms.float64 else 2.0**16
    scale = ops.select(ops.abs(wide) > 1, scalar_as(0.5 / shift, dtype), scalar_as(1.0, dtype))
    small = wide * scale
    split = small * scalar_as(shift + 1, dtype)
    change = ((split - (split - small)) - small) / scale
    is_finite = ops.abs(wide) < scalar_as(math.inf, dtype)  # `ops.isfinite` does not export.
    change = ops.select(is_finite, change, scalar_as(0.0, dtype))
    return cast(wide + ops.stop_gradient(change), x.dtype)


@staged
def lists_dtype(*lists: Any) -> Any:
    return compute_dtype(*[tensor for tensors in lists for tensor in tensors])


@staged
def settings_dtype(op: Choice, *lists: Any) -> Any:
    """float64 only for the fallback of a float64 call."""
    return ms.float32 if op else lists_dtype(*lists)


def setting(checked: float | Tensor | None, given: Any, dtype: Any) -> float | Tensor:
    """An op's setting: what its check made of a constant, or else the Tensor given."""
    return without_amp(cast, given, dtype) if checked is None else checked


# The ranges of csrc/core/rule.h.
SHARE, AMOUNT = (0.0, 1.0), (0.0, float(np.finfo(np.float32).max))
LIMIT, DIVISOR = (2.0**-126, math.inf), (2.0**-126, AMOUNT[1])


def nan_outside(bounds: tuple[float, float], value: Any) -> Any:
    """For a fallback's setting. A number has been checked, but a Tensor may not have been."""
    if not isinstance(value, Tensor):
        return value
    is_within = ops.logical_and(value >= bounds[0], value <= bounds[1])
    return ops.select(is_within, value, scalar_as(math.nan, value.dtype))


def scalar_as(value: float | Tensor, dtype: Any) -> Tensor:
    """A 0-d Tensor. Beside a Tensor, MindSpore would round a Python number to float32."""
    if isinstance(value, Tensor):
        return cast(value, dtype).reshape(())
    return _constant(value, dtype)


@staged
def _constant(value: float, dtype: Any) -> Tensor:
    return Tensor(value, dtype)


_reduce_sum = ops.ReduceSum()


def total(x: Tensor) -> Tensor:
    return _reduce_sum(x) if has_leaky_sum() else x.sum()


def assign(target: ms.Parameter, value: Tensor) -> None:
    # Assign has no bfloat16 kernel on CPU. A graph must still use it, and fail: it loses a copy_.
    if target.dtype == ms.bfloat16 and is_eager():
        target.copy_(cast(value, ms.bfloat16))
    else:
        ops.assign(target, cast(value, target.dtype))


@staged
def is_empty(tensor: Any) -> bool:
    """Whether it is known to have no elements. Many of MindSpore's CPU ops refuse such a tensor."""
    return 0 in tensor.shape


@staged
def has_rank(tensor: Any, rank: int) -> bool:
    """False where a graph does not know."""
    return len(tensor.shape) == rank and tensor.shape != (-2,)
