"""Casts that the fallbacks share. They compute in float32, as the kernels do."""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from mindspore_fused._runtime import is_eager, staged


@staged
def compute_dtype(*tensors: Any) -> Any:
    is_double = any(tensor is not None and tensor.dtype == ms.float64 for tensor in tensors)
    return ms.float64 if is_double else ms.float32


def cast(tensor: Tensor, dtype: Any) -> Tensor:
    return tensor if tensor.dtype == dtype else ops.cast(tensor, dtype)


def setting(checked: float | Tensor | None, given: Any) -> float | Tensor:
    """A kernel's setting: what its check made of a constant, or else the Tensor given."""
    return cast(given, ms.float32) if checked is None else checked


def scalar_as(value: float | Tensor, dtype: Any) -> Tensor:
    """A 0-d Tensor. Beside a Tensor, MindSpore would round a Python number to float32."""
    if isinstance(value, Tensor):
        return cast(value, dtype).reshape(())
    return _constant(value, dtype)


@staged
def _constant(value: float, dtype: Any) -> Tensor:
    return Tensor(value, dtype)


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
