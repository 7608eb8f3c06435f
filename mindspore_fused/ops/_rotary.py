"""Rotary position embedding."""

from __future__ import annotations

from typing import Any, Callable

from mindspore import Tensor

from mindspore_fused._catalog import rotary as declared
from mindspore_fused._catalog.rotary import MODES
from mindspore_fused._runtime import (
    Bind,
    Choice,
    Kernel,
    choose,
    dispatch,
    is_constant,
    leaf_for_rewriting,
    shape_check,
    staged,
)
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._numbers import as_number
from mindspore_fused.ops._rotary_fallback import rotary_fallback
from mindspore_fused.ops._rotary_vendors import rotary_vendors


@leaf_for_rewriting
def rotary_position_embedding(x: Tensor, cos: Tensor, sin: Tensor, mode: int = 0) -> Tensor:
    """`x * cos + turned(x) * sin`, where `turned` maps each pair `(a, b)` to `(-b, a)`.

    A pair is one value from each half of the last axis in mode 0, and two neighbours in mode 1. All
    three have four axes. `cos` and `sin` have one shape, and broadcast along the first three.
    """
    op, code = _plan(x, cos, sin, mode)
    _require_tables(x.shape, cos.shape, sin.shape)
    return dispatch(op, rotary_fallback, x, cos, sin, code)


@staged
def _plan(x: Any, cos: Any, sin: Any, mode: Any) -> tuple[Choice, int]:
    check.require_float("x", x)
    check.require_float("cos", cos)
    check.require_float("sin", sin)
    code = as_number(mode)
    if type(code) is not int:
        raise TypeError(f"mode must be a constant int, not {type(mode).__name__}")
    check.require_one_of("mode", code, MODES)
    return choose(_ROTARY[code], (x, cos, sin)), code


@shape_check
def _require_tables(x: check.Shape, cos: check.Shape, sin: check.Shape) -> bool:
    if len(x) != 4 or x[3] % 2 != 0:
        raise ValueError(f"x must have four axes and an even size along the last, not shape {x}")
    if len(cos) != 4 or cos[3] != x[3]:
        raise ValueError(f"cos must have four axes and end as x of shape {x} does, not shape {cos}")
    for axis in range(3):
        if cos[axis] != 1 and cos[axis] != x[axis]:
            raise ValueError(f"cos of shape {cos} does not broadcast to x of shape {x}")
    if sin != cos:
        raise ValueError(f"sin must have shape {cos}, not {sin}")
    return True


def _gradient(bind: Bind) -> Callable[..., Any]:
    grad, table_grad = bind(_ROTARY_GRAD), bind(_ROTARY_TABLE_GRAD)

    def bprop(x: Tensor, cos: Tensor, sin: Tensor, mode: int, _out: Any, dout: Tensor) -> Any:
        dx = None if is_constant(x) else grad(dout, cos, sin, mode)
        if is_constant(cos) and is_constant(sin):
            return dx, None, None, None
        dcos, dsin = table_grad(x, cos, sin, dout, mode)
        return dx, dcos, dsin, None

    return bprop


# One for each mode, because the vendor's op takes other shapes in each.
_ROTARY = [Kernel(declared.ROTARY, _gradient, rotary_vendors(mode)) for mode in MODES]
_ROTARY_GRAD, _ROTARY_TABLE_GRAD = Kernel(declared.ROTARY_GRAD), Kernel(declared.ROTARY_TABLE_GRAD)
