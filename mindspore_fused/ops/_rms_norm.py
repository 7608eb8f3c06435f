"""RMS normalisation, with or without a residual sum before it."""

from __future__ import annotations

import math
from typing import Any, Callable

from mindspore import Tensor, ops

from mindspore_fused._catalog import rms_norm as declared
from mindspore_fused._runtime import (
    Bind,
    Choice,
    Kernel,
    choose,
    dispatch,
    leaf_for_rewriting,
    staged,
)
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._numbers import as_number
from mindspore_fused.ops._operands import in_one_dtype, rounded_sum
from mindspore_fused.ops._precision import cast, compute_dtype, is_empty, scalar_as
from mindspore_fused.ops._row_vendors import RESIDUAL_RMS_NORM_VENDORS, RMS_NORM_VENDORS


@leaf_for_rewriting
def rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Returns `(x * rstd * gamma, rstd)`, for `rstd = 1 / sqrt(mean(x * x) + epsilon)`.

    The mean is over the last axes, as many as `gamma` has. `rstd` keeps them with a size of 1, and
    is float32.
    """
    op, eps, axes = _plan(x, gamma, epsilon)
    check.require_shape("gamma", gamma.shape, x.shape[-axes:])
    y, rstd = dispatch(op, _fallback, x, gamma, eps)
    return y, rstd


@leaf_for_rewriting
def residual_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """Returns `(rms_norm(s)[0], s)` over the last axis, for `s = input + residual`."""
    op, epsilon = _residual_plan(input, residual, weight, eps)
    shape = input.shape
    check.require_last_axis("input", shape)
    check.require_shape("residual", residual.shape, shape)
    if weight is not None:
        check.require_shape("weight", weight.shape, shape[-1:])
    input, residual = in_one_dtype(input, residual)
    y, total = dispatch(op, _residual_fallback, input, residual, weight, epsilon)
    return y, total


@staged
def _plan(x: Any, gamma: Any, epsilon: Any) -> tuple[Choice, float, int]:
    check.require_float("x", x)
    check.require_float("gamma", gamma)
    if gamma.shape in ((), (-2,)):
        raise ValueError("gamma must have at least one dimension, and a rank that a graph knows")
    eps = check.number("epsilon", as_number(epsilon))
    return choose(_RMS_NORM, (x, gamma)), eps, len(gamma.shape)


@staged
def _residual_plan(input: Any, residual: Any, weight: Any, eps: Any) -> tuple[Choice, float]:
    check.require_float("input", input)
    check.require_float("residual", residual)
    check.require_optional_float("weight", weight)
    epsilon = check.number("eps", as_number(eps))
    return choose(_RESIDUAL_RMS_NORM, (input, residual, weight)), epsilon


def _gradient(bind: Bind) -> Callable[..., Any]:
    grad = bind(_RMS_NORM_GRAD)

    def bprop(x: Tensor, gamma: Tensor, eps: float, _out: Any, dout: Any) -> Any:
        dy, drstd = dout
        dx, dgamma, _ = grad(x, dy, gamma, None, drstd, eps)
        return dx, dgamma, None

    return bprop


def _residual_gradient(bind: Bind) -> Callable[..., Any]:
    grad, bare_grad = bind(_RMS_NORM_GRAD), bind(_BARE_RMS_NORM_GRAD)

    def bprop(_x: Any, _residual: Any, weight: Any, eps: float, out: Any, dout: Any) -> Any:
        _, total = out
        dy, dtotal = dout
        if weight is None:
            dx = bare_grad(total, dy, dtotal, eps)[0]
            return dx, dx, None, None
        dx, dweight, _ = grad(total, dy, weight, dtotal, None, eps)
        return dx, dx, dweight, None

    return bprop


_RMS_NORM = Kernel(declared.RMS_NORM, _gradient, RMS_NORM_VENDORS)
_RESIDUAL_RMS_NORM = Kernel(
    declared.RESIDUAL_RMS_NORM, _residual_gradient, RESIDUAL_RMS_NORM_VENDORS
)
_RMS_NORM_GRAD = Kernel(declared.RMS_NORM_GRAD)
_BARE_RMS_NORM_GRAD = Kernel(declared.BARE_RMS_NORM_GRAD)


@staged
def _normalized_axes(gamma: Any) -> tuple[int, ...]:
    return (-1,) if gamma is None else tuple(range(-len(gamma.shape), 0))


def _fallback(input: Tensor, gamma: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    dtype, axes = compute_dtype(input, gamma), _normalized_axes(gamma)
    if is_empty(input):  # The mean of no values is NaN.
        shape = input.shape[: -len(axes)] + (1,) * len(axes)
        return input, ops.full(shape, math.nan, dtype=dtype)
    x = cast(input, dtype)
    rstd = ops.reciprocal(ops.sqrt(ops.mean(x * x, axes, True) + scalar_as(eps, dtype)))
    y = x * rstd if gamma is None else x * rstd * cast(gamma, dtype)
    return cast(y, input.dtype), rstd


def _residual_fallback(
    input: Tensor, residual: Tensor, weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    if is_empty(input):
        return input, input
    wide, total = rounded_sum(input, residual)
    return cast(_fallback(wide, weight, eps)[0], input.dtype), total
