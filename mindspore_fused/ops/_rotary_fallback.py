"""Rotary position embedding on MindSpore's plain ops."""

from __future__ import annotations

from mindspore import Tensor, ops

from mindspore_fused._catalog.rotary import HALVES
from mindspore_fused.ops._precision import cast, compute_dtype, is_empty
from mindspore_fused.ops._slices import halves


def swapped(x: Tensor, mode: int, negates: bool) -> Tensor:
    """Each pair `(a, b)` as `(b, a)`, or as `(-b, a)`."""
    a, b = halves(x.reshape(-1, x.shape[3] if mode == HALVES else 2))
    return ops.cat((-b if negates else b, a), 1).reshape(x.shape)


def rotary_fallback(input: Tensor, cos: Tensor, sin: Tensor, mode: int) -> Tensor:
    if is_empty(input):
        return input
    dtype = compute_dtype(input, cos, sin)
    x = cast(input, dtype)
    return cast(x * cast(cos, dtype) + swapped(x, mode, True) * cast(sin, dtype), input.dtype)
