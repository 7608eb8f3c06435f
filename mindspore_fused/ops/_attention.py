"""Scaled dot-product attention without dropout."""

from __future__ import annotations

import math
from functools import cache
from typing import Any, Callable

import mindspore as ms
from mindspore import Tensor, ops

from mindspore_fused._catalog.attention import CAUSAL, KERNELS, LAYOUTS, NARROW_KERNELS
from mindspore_fused._runtime import (
    Bind,
    Choice,
    Kernel,
    Op,
    choose,
    dispatch,
    has_cpu_kernels,
    is_constant,
    is_eager,
    leaf_for_rewriting,
    no_gradient,
    shape_check,
    staged,
    without_amp,
)
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._attention_fallback import attention_fallback
from mindspore_fused.ops._attention_vendors import vendors_for
from mindspore_fused.ops._precision import rounded

# Which of the first three axes holds the batch, the heads and the sequence.
_AXES = {layout: tuple(map(layout.index, "BHS")) for layout in LAYOUTS}


@leaf_for_rewriting
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    layout: str = "BHSD",
    compute_dtype: Any = None,
) -> Tensor:
    """`softmax(query @ key.T * scale + bias) @ value`, without storing the scores.

    `mask` is bool, and True means blocked. It and `bias` broadcast to (B, H, Lq, Lk).
    `causal` is False, True (for equal lengths), "top_left" or "bottom_right". `layout` is "BHSD",
    "BSHD" or "SBHD". Key and value may have fewer heads than the query. A query with no key left
    gives zeros. `compute_dtype=ms.bfloat16` rounds the factors, and adds up in float32.
    """
    op, axes, factor, corner, rounds_first = _plan(
        query, key, value, mask, bias, causal, scale, layout, compute_dtype
    )
    _require_operands(query.shape, key.shape, axes, causal is True)
    check.require_shape("value", value.shape, key.shape)
    scores = (*_in_order(query.shape, axes), key.shape[axes[2]])
    if mask is not None:
        _require_broadcast("mask", mask.shape, scores)
        mask = mask if is_eager() else ops.stop_gradient(mask)
    if bias is not None:
        _require_broadcast("bias", bias.shape, scores)
    if rounds_first:
        query, key, value = [without_amp(rounded, t) for t in (query, key, value)]

    # Not a `partial`, through which a graph can send each gradient to its neighbour.
    def fallback(q: Any, k: Any, v: Any, mask: Any, bias: Any, scale: Any, causal: int) -> Any:
        return attention_fallback(axes, q, k, v, mask, bias, scale, causal)

    return dispatch(op, fallback, query, key, value, mask, bias, factor, corner)[0]


@staged
def _plan(
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    bias: Any,
    causal: Any,
    scale: Any,
    layout: Any,
    compute_dtype: Any,
) -> tuple[Choice, check.Shape, float | None, int, bool]:
    check.require_float("query", query)
    check.require_dtype("key", key, query.dtype)
    check.require_dtype("value", value, query.dtype)
    if mask is not None:
        check.require_dtype("mask", mask, ms.bool_)
    check.require_optional_float("bias", bias)
    check.require_one_of("causal", causal, tuple(CAUSAL))
    check.require_one_of("layout", layout, LAYOUTS)
    factor = None if scale is None else check.number("scale", scale, low=-math.inf)
    is_narrow = check.is_narrow(compute_dtype)
    has_kernel = is_narrow and has_cpu_kernels()
    op = choose(_kernel(layout, has_kernel), (query, key, value, mask, bias), is_narrow)
    return op, _AXES[layout], factor, CAUSAL[causal], is_narrow and not (has_kernel and op)


def _in_order(shape: check.Shape, axes: check.Shape) -> check.Shape:
    return shape[axes[0]], shape[axes[1]], shape[axes[2]]


@shape_check
def _require_operands(
    query: check.Shape, key: check.Shape, axes: check.Shape, is_square: bool
) -> bool:
    if len(query) != 4:
        raise ValueError(f"query must have 4 dimensions, but has shape {query}")
    if len(key) != 4:
        raise ValueError(f"key must have 4 dimensions, but has shape {key}")
    batch, heads, queries = _in_order(query, axes)
    key_batch, key_heads, keys = _in_order(key, axes)
    if query[3] == 0 or heads == 0:
        raise ValueError(f"query must have heads and a head size, but has shape {query}")
    if key_batch != batch or key[3] != query[3]:
        raise ValueError(f"key must have the batch and head size of query {query}, not {key}")
    if key_heads == 0 or heads % key_heads != 0:
        raise ValueError(f"key has {key_heads} heads, which does not divide query's {heads}")
    if is_square and queries != keys:
        raise ValueError(
            f"causal=True needs equal lengths, not {queries} queries and {keys} keys. "
            "Say 'top_left' or 'bottom_right'"
        )
    return True


@shape_check
def _require_broadcast(name: str, shape: check.Shape, scores: check.Shape) -> bool:
    if len(shape) > 4:
        raise ValueError(f"{name} must have at most 4 dimensions, but has shape {shape}")
    for axis in range(-len(shape), 0):
        if shape[axis] != 1 and shape[axis] != scores[axis]:
            raise ValueError(f"{name} of shape {shape} does not broadcast to the scores {scores}")
    return True


@cache
def _kernel(layout: str, is_narrow: bool) -> Kernel:
    forward, grad, bias_grad = (NARROW_KERNELS if is_narrow else KERNELS)[layout]

    def gradient(bind: Bind) -> Callable[..., Any]:
        return _bprop(bind(Kernel(grad)), bind(Kernel(bias_grad)))

    return Kernel(forward, gradient, vendors_for(layout, _AXES[layout]))


def _bprop(grad: Op, bias_grad: Op) -> Callable[..., Any]:
    def bprop(
        q: Any, k: Any, v: Any, mask: Any, bias: Any, scale: Any, causal: int, out: Any, dout: Any
    ) -> Any:
        result, stats = out
        dq, dk, dv, _ = grad(q, k, v, result, stats, dout[0], mask, bias, scale, causal)
        dbias = None
        if bias is not None and not is_constant(bias):
            dbias = bias_grad(q, k, v, result, stats, dout[0], bias, mask, scale, causal)
        return dq, dk, dv, no_gradient(mask), dbias, None, None

    return bprop
