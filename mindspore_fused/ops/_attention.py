"""Scaled dot-product attention without dropout."""

from __future__ import annotations

import math
from functools import cache, partial
from typing import Any, Callable

import mindspore as ms
from mindspore import Tensor, ops

from mindspore_fused._catalog.attention import (
    CAUSAL,
    KERNELS,
    LAYOUTS,
    NARROW_KERNELS,
    RANGED_KERNELS,
    Kernels,
    is_decoding,
)
from mindspore_fused._runtime import (
    Bind,
    Choice,
    Kernel,
    Op,
    accelerator_has,
    choose,
    count_of,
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
from mindspore_fused.ops._attention_vendors import ranged_vendors_for, vendors_for
from mindspore_fused.ops._precision import rounded

# Which of the first three axes holds the batch, the heads and the sequence.
_AXES = {layout: tuple(map(layout.index, "BHS")) for layout in LAYOUTS}
_LONGEST_WINDOW = 2**62  # It blocks nothing, and fits an int64.
_KEYS_OF_ONE_BLOCK = 256  # `kLeastKeysPerPart` of csrc/cuda/attention_decode.cu.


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
    key_lengths: Tensor | None = None,
    window: int | None = None,
) -> Tensor:
    """`softmax(query @ key.T * scale + bias) @ value`, without storing the scores.

    `mask` is bool, and True means blocked. It and `bias` broadcast to (B, H, Lq, Lk).
    `causal` is False, True (for equal lengths), "top_left" or "bottom_right". `layout` is "BHSD",
    "BSHD" or "SBHD". Key and value may have fewer heads than the query. A query with no key left
    gives zeros. `compute_dtype=ms.bfloat16` rounds the factors, and adds up in float32.

    `key_lengths` is (B,). Keys and values past it are never read, and "bottom_right" counts from
    it. With `window`, a causal query sees its own key and the `window - 1` keys before it.
    """
    op, axes, factor, corner, span, layout_tensor, rounds_first = _plan(
        query, key, value, mask, bias, causal, scale, layout, compute_dtype, key_lengths, window
    )
    query_shape, key_shape = query.shape, key.shape
    _require_operands(query_shape, key_shape, value.shape, axes, causal is True)
    if mask is not None:
        _require_broadcast("mask", mask.shape, _of_scores(query_shape, key_shape, axes))
        mask = mask if is_eager() else ops.stop_gradient(mask)
    if bias is not None:
        _require_broadcast("bias", bias.shape, _of_scores(query_shape, key_shape, axes))
    if key_lengths is not None:
        check.require_shape("key_lengths", key_lengths.shape, (query_shape[axes[0]],))
        key_lengths = key_lengths if is_eager() else ops.stop_gradient(key_lengths)
        if op is None:  # A CPU kernel checks them itself.
            _require_lengths(key_lengths, key, axes)
    if rounds_first:
        query, key, value = [without_amp(rounded, t) for t in (query, key, value)]

    # Not a `partial`, through which a graph can send each gradient to its neighbour.
    def fallback(
        q: Any,
        k: Any,
        v: Any,
        mask: Any,
        bias: Any,
        scale: Any,
        causal: int,
        lengths: Any = None,
        window: Any = None,
        _layout: Any = None,
    ) -> Any:
        return attention_fallback(axes, q, k, v, mask, bias, scale, causal, lengths, window)

    ranged = () if layout_tensor is None else (key_lengths, span, layout_tensor)
    return dispatch(op, fallback, query, key, value, mask, bias, factor, corner, *ranged)[0]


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
    key_lengths: Any,
    window: Any,
) -> tuple[Choice, check.Shape, float | None, int, int | None, Tensor | None, bool]:
    """The layout is a Tensor for an entry point that takes it, and else None."""
    check.require_float("query", query)
    dtype = query.dtype
    check.require_dtype("key", key, dtype)
    check.require_dtype("value", value, dtype)
    if mask is not None:
        check.require_dtype("mask", mask, ms.bool_)
    check.require_optional_float("bias", bias)
    check.require_one_of("causal", causal, tuple(CAUSAL))
    check.require_one_of("layout", layout, LAYOUTS)
    if key_lengths is not None:
        check.require_index("key_lengths", key_lengths)
    if window is not None:
        window = min(check.count("window", window, 1), _LONGEST_WINDOW)
        if not causal:
            raise ValueError(
                "window counts back from a query's own key, so it needs causal=True, 'top_left' or "
                "'bottom_right'"
            )
    factor = None if scale is None else check.number("scale", scale, low=-math.inf)
    axes, is_narrow = _AXES[layout], check.is_narrow(compute_dtype)
    has_narrow = is_narrow and has_cpu_kernels()
    is_ranged = has_narrow or key_lengths is not None or window is not None
    is_ranged = is_ranged or _needs_workspace(query.shape, key.shape, axes[2])
    tensors = query, key, value, mask, bias, key_lengths
    if is_ranged:
        op = choose(_ranged_kernel(layout, has_narrow), tensors, is_narrow)
    else:
        op = choose(_kernel(layout), tensors[:-1], is_narrow)
    layout_tensor = count_of(LAYOUTS.index(layout) + 1) if is_ranged else None
    rounds_first = is_narrow and not (has_narrow and op)
    return op, axes, factor, CAUSAL[causal], window, layout_tensor, rounds_first


def _needs_workspace(query: check.Shape, key: check.Shape, sequence: int) -> bool:
    """A GPU splits a long cache among blocks. The released entry points have no room for that."""
    if len(query) != 4 or len(key) != 4 or 0 <= key[sequence] <= _KEYS_OF_ONE_BLOCK:
        return False
    is_split = is_decoding(query[sequence], _KEYS_OF_ONE_BLOCK) and 0 < query[3] <= 128
    return is_split and accelerator_has(RANGED_KERNELS.forward.name)


@staged
def _require_lengths(key_lengths: Any, key: Any, axes: check.Shape) -> bool:
    def is_within(name: str, length: float) -> None:
        keys = key.shape[axes[2]]
        if not 0 <= length <= keys:
            raise ValueError(f"{name} must be in [0, {keys}], not {length:.0f}")

    if 0 not in key_lengths.shape:
        check.require_in_range("key_lengths", key_lengths, is_within)
    return True


def _of_scores(query: check.Shape, key: check.Shape, axes: check.Shape) -> check.Shape:
    return query[axes[0]], query[axes[1]], query[axes[2]], key[axes[2]]


@shape_check
def _require_operands(
    query: check.Shape, key: check.Shape, value: check.Shape, axes: check.Shape, is_square: bool
) -> bool:
    if len(query) != 4:
        raise ValueError(f"query must have 4 dimensions, but has shape {query}")
    if len(key) != 4:
        raise ValueError(f"key must have 4 dimensions, but has shape {key}")
    batch, heads, queries, keys = _of_scores(query, key, axes)
    key_heads = key[axes[1]]
    if query[3] == 0 or heads == 0:
        raise ValueError(f"query must have heads and a head size, but has shape {query}")
    if key[axes[0]] != batch or key[3] != query[3]:
        raise ValueError(f"key must have the batch and head size of query {query}, not {key}")
    if key_heads == 0 or heads % key_heads != 0:
        raise ValueError(f"key has {key_heads} heads, which does not divide query's {heads}")
    if is_square and queries != keys:
        raise ValueError(
            f"causal=True needs equal lengths, not {queries} queries and {keys} keys. "
            "Say 'top_left' or 'bottom_right'"
        )
    if value != key:
        raise ValueError(f"value must have shape {key}, not {value}")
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
def _kernel(layout: str) -> Kernel:
    gradient = partial(_gradient, _bprop, KERNELS[layout])
    return Kernel(KERNELS[layout].forward, gradient, vendors_for(layout, _AXES[layout]))


@cache
def _ranged_kernel(layout: str, is_narrow: bool) -> Kernel:
    kernels = NARROW_KERNELS if is_narrow else RANGED_KERNELS
    gradient = partial(_gradient, _ranged_bprop, kernels)
    return Kernel(kernels.forward, gradient, ranged_vendors_for(layout, _AXES[layout]))


def _gradient(make_bprop: Callable[[Op, Op], Op], kernels: Kernels, bind: Bind) -> Op:
    return make_bprop(bind(Kernel(kernels.grad)), bind(Kernel(kernels.bias_grad)))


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


def _ranged_bprop(grad: Op, bias_grad: Op) -> Callable[..., Any]:
    """The same with three more inputs, because a graph refuses a bprop that takes `*args`."""

    def bprop(
        q: Any,
        k: Any,
        v: Any,
        mask: Any,
        bias: Any,
        scale: Any,
        causal: int,
        lengths: Any,
        window: Any,
        layout: Any,
        out: Any,
        dout: Any,
    ) -> Any:
        saved, options = (
            (q, k, v, out[0], out[1], dout[0]),
            (scale, causal, lengths, window, layout),
        )
        dq, dk, dv, _ = grad(*saved, mask, bias, *options)
        dbias = None
        if bias is not None and not is_constant(bias):
            dbias = bias_grad(*saved, bias, mask, *options)
        of_options = None, None, no_gradient(lengths), None, no_gradient(layout)
        return (dq, dk, dv, no_gradient(mask), dbias, *of_options)

    return bprop
