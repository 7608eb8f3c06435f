"""Slices for code that a graph may compile.

In MindSpore 2.10, once a graph has used `+=` on a tensor, a compiled subscript of any tensor breaks
later compilations in the process. An eager subscript is harmless, and often only a view.
"""

from __future__ import annotations

from mindspore import Tensor, ops

from mindspore_fused._runtime import is_eager

_slice = ops.StridedSlice()
_split = ops.Split(-1, 2)
_pick = ops.StridedSlice(shrink_axis_mask=1)


def row_of(x: Tensor, i: int) -> Tensor:
    return x[i] if is_eager() else _pick(x, (i,), (i + 1,), (1,))


def rows_between(x: Tensor, start: int, stop: int) -> Tensor:
    return x[start:stop] if is_eager() else _slice(x, (start,), (stop,), (1,))


def first_column(x: Tensor) -> Tensor:
    """It keeps the last axis. StridedSlice's own ellipsis fails on a vector."""
    return x[..., :1] if is_eager() else ops.gather(x, Tensor([0]), -1)


def halves(x: Tensor) -> tuple[Tensor, Tensor]:
    """Of the last axis, whose size is even."""
    if is_eager():
        half = x.shape[-1] // 2
        return x[..., :half], x[..., half:]
    first, second = _split(x)
    return first, second
