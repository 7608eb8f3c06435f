"""Layer normalisation, with or without a residual sum before it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, Callable

import mindspore as ms
from mindspore import Tensor, ops

from mindspore_fused._catalog.layer_norm import (
    AFFINE_LAYER_NORM_GRAD,
    LAYER_NORM,
    LAYER_NORM_GRAD,
    RESIDUAL_LAYER_NORM,
)
from mindspore_fused._runtime import (
    Bind,
    Choice,
    Kernel,
    choose,
    dispatch,
    leaf_for_rewriting,
    shape_check,
    staged,
)
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._numbers import as_number
from mindspore_fused.ops._operands import in_one_dtype, rounded_sum
from mindspore_fused.ops._precision import cast, compute_dtype, is_empty, scalar_as
from mindspore_fused.ops._row_vendors import LAYER_NORM_VENDORS, RESIDUAL_VENDORS
from mindspore_fused.ops._slices import first_column


@leaf_for_rewriting
def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises the last axes, whose sizes are `normalized_shape`, then scales and shifts."""
    op, epsilon = _plan(input, None, weight, bias, eps, False)
    shape = _as_shape(normalized_shape)
    _require_an_axis(len(shape))
    check.require_shape("normalized_shape's part of input", input.shape[-len(shape) :], shape)
    _require_affine(weight, bias, shape)
    if _has_dynamic_length(shape):
        size = -1
    elif len(shape) == 1:
        return dispatch(op, _fallback, input, weight, bias, epsilon)
    else:
        size = 1
        for dim in shape:
            size *= dim
    rows = input.reshape(input.shape[: -len(shape)] + (size,))  # noqa: RUF005 (the rank may be dynamic)
    weight = None if weight is None else weight.reshape(size)
    bias = None if bias is None else bias.reshape(size)
    return dispatch(op, _fallback, rows, weight, bias, epsilon).reshape(input.shape)


@leaf_for_rewriting
def residual_layer_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    """Returns `(layer_norm(s), s)` over the last axis, for `s = input + residual`."""
    op, epsilon = _plan(input, residual, weight, bias, eps, True)
    check.require_last_axis("input", input.shape)
    check.require_shape("residual", residual.shape, input.shape)
    _require_affine(weight, bias, input.shape[-1:])
    input, residual = in_one_dtype(input, residual)
    normalized, total = dispatch(op, _residual_fallback, input, residual, weight, bias, epsilon)
    return normalized, total


@staged
def _plan(
    input: Any, residual: Any, weight: Any, bias: Any, eps: Any, has_residual: bool
) -> tuple[Choice, float]:
    check.require_float("input", input)
    if has_residual:
        check.require_float("residual", residual)
    check.require_optional_float("weight", weight)
    check.require_optional_float("bias", bias)
    epsilon = check.number("eps", as_number(eps))
    if has_residual:
        return choose(_RESIDUAL_LAYER_NORM, (input, residual, weight, bias)), epsilon
    return choose(_LAYER_NORM, (input, weight, bias)), epsilon


def _as_shape(given: Any) -> Any:
    sizes = given if isinstance(given, (tuple, list)) else (given,)
    if _has_dynamic_length(sizes):
        return sizes
    return _constant_sizes(sizes) or tuple(sizes)


@staged
def _has_dynamic_length(sizes: Any) -> bool:
    """As has a part of the shape of a tensor whose rank a graph does not know."""
    return sizes is None


@staged
def _constant_sizes(given: Sequence[Any]) -> check.Shape:
    """As Python ints. Empty if a graph learns some of them only when it runs."""
    sizes = tuple(map(as_number, given))
    if not all(map(check.is_size, sizes)):
        raise TypeError(f"normalized_shape must be an int, or a tuple or list of them, not {given}")
    return sizes if all(isinstance(size, int) for size in sizes) else ()


@shape_check
def _require_an_axis(count: int) -> bool:
    if count == 0:
        raise ValueError("normalized_shape must name at least one axis")
    return True


def _require_affine(weight: Tensor | None, bias: Tensor | None, shape: check.Shape) -> None:
    if weight is not None:
        check.require_shape("weight", weight.shape, shape)
    if bias is not None:
        check.require_shape("bias", bias.shape, shape)


def _backward(bind: Bind) -> Callable[..., Any]:
    """The kernels write each gradient in its own dtype: a GPU has no cast to bfloat16."""
    bare_grad, affine_grad = bind(_LAYER_NORM_GRAD), bind(_AFFINE_LAYER_NORM_GRAD)

    def backward(x: Tensor, dy: Tensor, dsum: Any, weight: Any, bias: Any, eps: float) -> Any:
        if weight is not None:
            dx, dweight, dbias, _ = affine_grad(
                x, dy, weight, weight if bias is None else bias, dsum, eps
            )
            return dx, dweight, None if bias is None else dbias
        dx, _, dbias, _ = bare_grad(x, dy, dsum, None, eps)
        if bias is not None and bias.dtype != ms.float32:  # Any weight gives the same dbias.
            dbias = affine_grad(x, dy, bias, bias, None, eps)[2]
        return dx, None, None if bias is None else dbias

    return backward


def _gradient(bind: Bind) -> Callable[..., Any]:
    backward = _backward(bind)

    def bprop(x: Tensor, weight: Any, bias: Any, eps: float, _out: Any, dout: Tensor) -> Any:
        dx, dweight, dbias = backward(x, dout, None, weight, bias, eps)
        return dx, dweight, dbias, None

    return bprop


def _residual_gradient(bind: Bind) -> Callable[..., Any]:
    backward = _backward(bind)

    def bprop(
        _x: Any, _residual: Any, weight: Any, bias: Any, eps: float, out: Any, dout: Any
    ) -> Any:
        _, total = out
        dy, dtotal = dout
        dx, dweight, dbias = backward(total, dy, dtotal, weight, bias, eps)
        return dx, dx, dweight, dbias, None

    return bprop


_LAYER_NORM = Kernel(LAYER_NORM, _gradient, LAYER_NORM_VENDORS)
_RESIDUAL_LAYER_NORM = Kernel(RESIDUAL_LAYER_NORM, _residual_gradient, RESIDUAL_VENDORS)
_LAYER_NORM_GRAD = Kernel(LAYER_NORM_GRAD)
_AFFINE_LAYER_NORM_GRAD = Kernel(AFFINE_LAYER_NORM_GRAD)


def _fallback(input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    if is_empty(input):
        return input
    dtype = compute_dtype(input, weight, bias)
    x = cast(input, dtype)
    # A shift changes nothing, except that MindSpore's LayerNorm loses digits to a large mean.
    x = x - ops.stop_gradient(first_column(x))
    gamma = ops.ones(x.shape[-1:], dtype) if weight is None else cast(weight, dtype)
    beta = ops.zeros(x.shape[-1:], dtype) if bias is None else cast(bias, dtype)
    if dtype == ms.float64:  # There MindSpore's is only as exact as float32.
        x = x - ops.mean(x, -1, True)
        std = ops.sqrt(ops.mean(x * x, -1, True) + scalar_as(eps, dtype))
        return cast(x / std * gamma + beta, input.dtype)
    return cast(_stock_layer_norm(eps)(x, gamma, beta)[0], input.dtype)


@staged
@cache
def _stock_layer_norm(eps: float) -> ops.LayerNorm:
    return ops.LayerNorm(-1, -1, eps)


def _residual_fallback(
    input: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    if is_empty(input):
        return input, input
    wide, total = rounded_sum(input, residual)
    return cast(_fallback(wide, weight, bias, eps), input.dtype), total
