"""The joint norm of many tensors, in one op."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from mindspore_fused._catalog.global_norm import GLOBAL_NORM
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
from mindspore_fused.ops._precision import cast, has_rank, is_empty, lists_dtype, scalar_as, total


@leaf_for_rewriting
def global_norm(x: Sequence[Tensor]) -> Tensor:
    """`sqrt(sum((t * t).sum() for t in x))`, as a 0-d float32 Tensor that stays on the device."""
    op, count = _plan(x)
    norm = dispatch_lists(op, _fallback, (count,), (x,), ())[0]
    return norm if has_rank(norm, 0) else norm.reshape(())


@staged
def _plan(x: Any) -> tuple[Choice, Tensor]:
    check.require_some_floats("x", x)
    return choose(_KERNEL.for_lists_of(len(x)), x), count_of(len(x))


_for_each = ops.HyperMap()


def _dot(dtype: Any, a: Tensor, b: Tensor) -> Tensor:
    if is_empty(a):
        return scalar_as(0.0, dtype)
    return total(cast(a, dtype) * cast(b, dtype))


def total_dot(a: Sequence[Tensor], b: Sequence[Tensor], dtype: Any) -> Tensor:
    return total(ops.stack(_for_each(partial(_dot, dtype), a, b)))


def _widened(dtype: Any, x: Tensor) -> Tensor:
    return x if is_empty(x) else cast(x, dtype)


def _fallback(_: Tensor, x: Sequence[Tensor]) -> tuple[Tensor]:
    dtype = lists_dtype(x)
    # One cast for both factors: on CPU MindSpore cannot add up bfloat16 gradients.
    wide = _for_each(partial(_widened, dtype), x)
    squares = total_dot(wide, wide, dtype)
    # Choosing before the root gives a gradient of 0 at 0, and not NaN.
    is_zero = squares == 0
    root = ops.sqrt(ops.select(is_zero, scalar_as(1.0, dtype), squares))
    return (cast(ops.select(is_zero, scalar_as(0.0, dtype), root), ms.float32),)


def _input_gradient(norm: Tensor, dnorm: Tensor, x: Tensor) -> Tensor:
    # x / norm is at most 1, while dnorm / norm can overflow.
    return x if is_empty(x) else cast(cast(x, ms.float32) / norm * dnorm, x.dtype)


def _bprop(*args: Any) -> Any:
    """dx = x / norm * dnorm, in pure ops."""
    count, x, outputs, gradients = args[0], args[1:-2], args[-2], args[-1]
    norm, dnorm = outputs[0].reshape(()), gradients[0].reshape(())
    divisor = ops.select(norm == 0, scalar_as(1.0, ms.float32), norm)
    return (no_gradient(count), *_for_each(partial(_input_gradient, divisor, dnorm), x))


_KERNEL = Kernel(GLOBAL_NORM, lambda bind: _bprop)
