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
