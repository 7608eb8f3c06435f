"""Copies of many tensors in place, in one op. `set_data` would move a Parameter instead."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor, ops

from mindspore_fused._catalog.copy import COPY
from mindspore_fused._runtime import Choice, Kernel, choose, dispatch_lists, staged
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._precision import assign, cast, compute_dtype, is_empty, scalar_as

_KERNEL = Kernel(COPY)


def copy_into(
    targets: Sequence[Parameter], sources: Sequence[Tensor], condition: float | Tensor = 1.0
) -> None:
    """`target = source` in the target's dtype, unless `condition`, a float32, is 0."""
    dispatch_lists(_plan(targets, sources), _fallback, (), (targets, sources), (condition,))


@staged
def _plan(targets: Any, sources: Any) -> Choice:
    check.require_pairs("targets", targets, "sources", sources)
    return choose(_KERNEL.for_lists_of(len(targets)), (*targets, *sources))


_for_each = ops.HyperMap()


def _fallback(
    targets: Sequence[Parameter], sources: Sequence[Tensor], condition: float | Tensor
) -> None:
    if len(targets) > 0:
        _for_each(partial(copy_one, condition), tuple(targets), tuple(sources))


def copy_one(condition: float | Tensor, target: Parameter, source: Tensor) -> bool:
    if is_empty(target):
        return True
    dtype = target.dtype if target.dtype in check.INTEGERS else compute_dtype(target, source)
    is_kept = scalar_as(condition, ms.float32) == 0
    assign(target, ops.select(is_kept, cast(target, dtype), cast(source, dtype)))
    return True
