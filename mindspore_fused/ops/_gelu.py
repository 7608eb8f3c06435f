"""GELU, with or without a bias before it."""

from __future__ import annotations

from typing import Any, Callable

from mindspore import Tensor, ops

from mindspore_fused._catalog.gelu import BIAS_GELU_GRAD, FORMS, GELU, GELU_GRAD
from mindspore_fused._runtime import (
    Bind,
    Choice,
    Kernel,
    choose,
    dispatch,
    is_for_onnx,
    leaf_for_rewriting,
    staged,
)
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._gelu_onnx import fitted_tail
from mindspore_fused.ops._precision import cast, compute_dtype, is_empty, scalar_as
from mindspore_fused.ops._row_vendors import GELU_VENDORS


@leaf_for_rewriting
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """GELU: the exact form for `approximate="none"`, the approximation for `"tanh"`."""
    op, use_tanh = _plan(input, None, approximate, False)
    return dispatch(op, gelu_fallback, input, None, use_tanh)


@leaf_for_rewriting
def bias_gelu(input: Tensor, bias: Tensor, *, approximate: str = "none") -> Tensor:
    """`gelu(input + bias)`, with `bias` along the last axis."""
    op, use_tanh = _plan(input, bias, approximate, True)
    check.require_last_axis("input", input.shape)
    check.require_shape("bias", bias.shape, input.shape[-1:])
    return dispatch(op, gelu_fallback, input, bias, use_tanh)


@staged
def _plan(input: Any, bias: Any, approximate: Any, has_bias: bool) -> tuple[Choice, int]:
    check.require_float("input", input)
    if has_bias:
        check.require_float("bias", bias)
    if not (isinstance(approximate, str) and approximate in FORMS):  # Or a subclass, as in stock.
        check.require_one_of("approximate", approximate, FORMS)
    return choose(_GELU, (input, bias)), FORMS.index(approximate)


def _gradient(bind: Bind) -> Callable[..., Any]:
    gelu_grad, bias_gelu_grad = bind(_GELU_GRAD), bind(_BIAS_GELU_GRAD)

    def bprop(x: Tensor, bias: Tensor | None, use_tanh: int, _out: Any, dout: Tensor) -> Any:
        if bias is None:
            return gelu_grad(x, dout, use_tanh), None, None
        dx, dbias, _ = bias_gelu_grad(x, dout, bias, use_tanh)
        return dx, dbias, None

    return bprop


_GELU = Kernel(GELU, _gradient, GELU_VENDORS)
_GELU_GRAD, _BIAS_GELU_GRAD = Kernel(GELU_GRAD), Kernel(BIAS_GELU_GRAD)

_SATURATION = 14.0  # From here on GELU is ReLU.


def gelu_fallback(input: Tensor, bias: Tensor | None, use_tanh: int) -> Tensor:
    if is_empty(input):
        return input
    dtype = compute_dtype(input, bias)
    x = cast(input, dtype)
    if bias is not None:
        x = x + cast(bias, dtype)
    # MindSpore's own GELU gives NaN at the extremes. This one follows csrc/core/gelu_rule.h.
    zero, is_positive = scalar_as(0.0, dtype), x > 0
    left = ops.select(is_positive, -x, x)
    left = ops.select(left < -_SATURATION, zero, left)
    if use_tanh:
        cubic = left * left * scalar_as(0.07135481627260025, dtype)
        tail = ops.sigmoid(left * (cubic + scalar_as(1.5957691216057308, dtype)))
    elif is_for_onnx():
        tail = fitted_tail(left)
    else:
        tail = ops.erfc(-left * scalar_as(0.7071067811865476, dtype)) * 0.5
    return cast(ops.select(is_positive, x, zero) + left * tail, input.dtype)
