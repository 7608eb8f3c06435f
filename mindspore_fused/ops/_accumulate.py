"""Clipping of many gradients by their joint norm, and their addition to sums, in one op."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor, ops

from mindspore_fused._catalog.accumulate import CLIP_AND_ACCUMULATE
from mindspore_fused._runtime import (
    Choice,
    Kernel,
    choose,
    count_of,
    dispatch_lists,
    is_differentiating,
    is_eager,
    leaf_for_rewriting,
    staged,
)
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._global_norm import total_dot
from mindspore_fused.ops._precision import (
    AMOUNT,
    LIMIT,
    assign,
    cast,
    has_rank,
    is_empty,
    lists_dtype,
    nan_outside,
    scalar_as,
    setting,
    settings_dtype,
)

_KERNEL = Kernel(CLIP_AND_ACCUMULATE)


@leaf_for_rewriting
def clip_and_accumulate(
    sums: Sequence[Parameter], grads: Sequence[Tensor], clip_norm: float | Tensor
) -> Tensor:
    """In place: `sum += grad * min(1, clip_norm / norm)`, for the global norm of `grads`.

    Returns that norm, a 0-d float32 Tensor with no gradient. If it is not finite, nothing is added.
    """
    op, count, constant = _plan(sums, grads, clip_norm)
    limit = setting(constant, clip_norm, settings_dtype(op, sums, grads))
    norm = dispatch_lists(op, _fallback, (count,), (sums, grads), (limit,))[0]
    norm = norm if has_rank(norm, 0) else norm.reshape(())
    # A needless op would wake MindSpore's queue.
    return norm if is_eager() and not is_differentiating() else ops.stop_gradient(norm)


@staged
def _plan(sums: Any, grads: Any, clip_norm: Any) -> tuple[Choice, Tensor, float | None]:
    check.require_some_floats("sums", sums)
    check.require_pairs("sums", sums, "grads", grads)
    constant = check.scalar("clip_norm", clip_norm, check.limit)
    return choose(_KERNEL.for_lists_of(len(sums)), (*sums, *grads)), count_of(len(sums)), constant


_for_each = ops.HyperMap()


def _fallback(
    _: Tensor, sums: Sequence[Parameter], grads: Sequence[Tensor], clip_norm: float | Tensor
) -> tuple[Tensor]:
    dtype = lists_dtype(sums, grads)
    norm = ops.sqrt(total_dot(grads, grads, dtype))
    limit = scalar_as(nan_outside(LIMIT, clip_norm), dtype)
    factor = ops.select(norm <= limit, scalar_as(1.0, dtype), limit / norm)
    is_finite = norm <= scalar_as(AMOUNT[1], dtype)  # As the float32 that is returned.
    _for_each(partial(_add_one, is_finite, factor), tuple(sums), tuple(grads))
    return (cast(norm, ms.float32),)


def _add_one(is_finite: Tensor, factor: Tensor, total: Parameter, grad: Tensor) -> bool:
    if not is_empty(total):
        old = cast(total, factor.dtype)
        assign(total, ops.select(is_finite, old + cast(grad, factor.dtype) * factor, old))
    return True
