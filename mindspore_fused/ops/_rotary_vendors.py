"""Rotary position embedding on MindSpore's op, which on Ascend is CANN's fused one."""

from __future__ import annotations

from functools import partial
from typing import Any

from mindspore import Tensor, nn, ops

from mindspore_fused._catalog.rotary import HALVES
from mindspore_fused._runtime import Vendor, is_constant, staged
from mindspore_fused.ops._precision import cast
from mindspore_fused.ops._rotary_fallback import swapped
from mindspore_fused.ops._row_vendors import fits_rows, parameter_dtype


class _WithTableGradients(nn.Cell):
    """MindSpore's op gives the tables zeros. A graph drops these gradients if they go unused."""

    def __init__(self, mode: int) -> None:
        super().__init__()
        self.mode = mode

    def construct(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return ops.rotary_position_embedding(x, cos, sin, self.mode)

    def bprop(self, x: Tensor, cos: Tensor, sin: Tensor, _out: Tensor, dy: Tensor) -> Any:
        dx = ops.rotary_position_embedding(dy, cos, -swapped(sin, self.mode, False), self.mode)
        return dx, _sum_to(dy * x, cos), _sum_to(dy * swapped(x, self.mode, True), sin)


@staged
def _shared_axes(x: Any, table: Any) -> tuple[int, ...]:
    return tuple(axis for axis in range(3) if table.shape[axis] != x.shape[axis])


def _sum_to(gradient: Tensor, table: Tensor) -> Tensor:
    axes = _shared_axes(gradient, table)
    return gradient.sum(axes, keepdims=True) if axes else gradient


def _rotary(input: Tensor, cos: Tensor, sin: Tensor, mode: int) -> Tensor:
    dtype = parameter_dtype(input, cos, sin)  # MindSpore wants that for x too.
    operands = cast(input, dtype), cast(cos, dtype), cast(sin, dtype)
    if is_constant(cos) and is_constant(sin):
        return cast(ops.rotary_position_embedding(*operands, mode), input.dtype)
    return cast(_WithTableGradients(mode)(*operands), input.dtype)


def _fits(mode: int, x: Any, cos: Any, sin: Any) -> bool:
    """The limits in the manual of `mindspore.ops.rotary_position_embedding`."""
    has_known_shapes = len(x.shape) == len(cos.shape) == 4 and min(*x.shape, *cos.shape) > 0
    if not (has_known_shapes and fits_rows(x, cos, sin) and x.shape[3] < 896):
        return False
    for layout in ("BNS", "BSN", "SBN"):
        (batch, heads, length), table = (
            [t.shape[layout.index(a)] for a in "BNS"] for t in (x, cos)
        )
        allowed = [(1, 1), (batch, 1), (batch, heads)] if mode == HALVES else [(1, 1)]
        if table in [[*shared, length] for shared in allowed]:
            is_aligned = x.shape[3] % 8 == 0  # To 32 bytes, in the widest dtype.
            is_refused = layout == "BNS" and is_aligned and batch * heads > 8 * length
            return max(batch, heads) < 1000 and not is_refused
    return False


def rotary_vendors(mode: int) -> dict[str, list[Vendor]]:
    name = "MindSpore's rotary_position_embedding"
    return {"Ascend": [Vendor(name, _rotary, partial(_fits, mode))]}
