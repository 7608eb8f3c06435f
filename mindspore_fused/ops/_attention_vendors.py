"""Attention on a device's own ops, in the inputs' dtype. A query with no key gives zeros."""

from __future__ import annotations

import math
from functools import cache, partial
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from mindspore_fused._catalog.attention import BOTTOM_RIGHT, NOT_CAUSAL, TOP_LEFT
from mindspore_fused._runtime import Vendor, is_ampere_or_newer, staged
from mindspore_fused.ops._attention_fallback import (
    heads_first,
    in_layout,
    is_future,
    is_invalid,
    is_past,
    positions,
    range_mask,
    scores_of,
    weighted_sum,
    zeroed,
)
from mindspore_fused.ops._checks import Shape
from mindspore_fused.ops._precision import cast, compute_dtype, scalar_as


def vendors_for(layout: str, axes: Shape) -> dict[str, list[Vendor]]:
    """`axes` are those of the batch, the heads and the sequence."""

    # Not a `partial`, through which a graph can send each gradient to its neighbour.
    def flash(q: Any, k: Any, v: Any, mask: Any, _: None, scale: Any, causal: int) -> Any:
        return (_flash(layout, axes, q, k, v, mask, scale, causal),)

    def products(q: Any, k: Any, v: Any, mask: Any, bias: Any, scale: Any, causal: int) -> Any:
        return (_products(axes, q, k, v, mask, bias, scale, causal),)

    def fits_products(q: Any, k: Any, v: Any, mask: Any, bias: Any) -> bool:
        return _has_scores(q, k) and compute_dtype(q, bias) == ms.float32

    def beats_plain_cores(q: Any, k: Any, *rest: Any) -> bool:
        # MindSpore has no bfloat16 product on a GPU.
        is_possible = q.dtype == ms.float16 and fits_products(q, k, *rest)
        return is_possible and not _gets_tensor_cores(q.shape[3])

    name = "MindSpore's products and softmax"
    return {
        "Ascend": [
            Vendor("flash_attention_score", flash, partial(_fits_flash, axes)),
            Vendor(name, products, fits_products),
        ],
        "GPU": [Vendor(name, products, beats_plain_cores)],
    }


def ranged_vendors_for(layout: str, axes: Shape) -> dict[str, list[Vendor]]:
    """For a call with `key_lengths` or `window`."""

    def flash(
        q: Any,
        k: Any,
        v: Any,
        mask: Any,
        _: None,
        scale: Any,
        causal: int,
        lengths: Any,
        window: Any,
        __: Any,
    ) -> Any:
        keys = k.shape[axes[2]]
        mask = range_mask(mask, q.shape[axes[2]], keys, causal, lengths, window)
        if lengths is None:
            return (_flash(layout, axes, q, k, v, mask, scale, NOT_CAUSAL),)
        k, v = [zeroed(t, in_layout(is_past(lengths, keys), axes)) for t in (k, v)]
        out = _flash(layout, axes, q, k, v, mask, scale, NOT_CAUSAL)
        is_wrong = in_layout(is_invalid(lengths, keys), axes)
        return (ops.select(is_wrong, scalar_as(math.nan, out.dtype), out),)

    name = "flash_attention_score, with a mask for key_lengths and window that skips no tile,"
    return {"Ascend": [Vendor(name, flash, partial(_fits_flash, axes))]}


def _fits_flash(axes: Shape, q: Any, k: Any, v: Any, mask: Any, bias: Any, *_: Any) -> bool:
    # It would scale a bias along with the scores, and promises it no gradient.
    is_plain = bias is None and q.dtype in (ms.float16, ms.bfloat16)
    return is_plain and _has_scores(q, k) and _is_within_flash(axes, q.shape, k.shape)


def _has_scores(query: Any, key: Any) -> bool:
    """A graph must also know the head size, which gives the scale."""
    return all(len(t.shape) == 4 and 0 not in t.shape for t in (query, key)) and query.shape[3] > 0


def _gets_tensor_cores(head_size: int) -> bool:
    """In our CUDA kernels, by `with_math` of csrc/cuda/attention_tile.cuh."""
    return head_size <= 128 and head_size % 8 == 0 and is_ampere_or_newer()


def _is_within_flash(axes: Shape, query: Shape, key: Shape) -> bool:
    """Its documented limits. A graph must know the count of heads, which is a setting."""
    batch, heads, queries = (query[axis] for axis in axes)
    has_heads = 0 < heads <= 256 and query[3] <= 512 and query[3] % 16 == 0
    return has_heads and batch <= 2048 and max(queries, key[axes[2]]) <= 512 * 1024


_FLASH_LAYOUTS = {"BHSD": "BNSD", "BSHD": "BSND", "SBHD": "SBH"}
# Its `sparse_mode`s. A causal one skips the tiles past the diagonal, and takes a fixed triangle.
_WHOLE_MASK, _FROM_TOP_LEFT, _FROM_BOTTOM_RIGHT = 0, 2, 3
_ALL_TOKENS = 2**31 - 1


def _flash(
    layout: str, axes: Shape, q: Tensor, k: Tensor, v: Tensor, mask: Any, scale: Any, causal: int
) -> Tensor:
    shape, mode, has_no_key = q.shape, _sparse_mode(q, k, axes, mask, causal), None
    if mode != _WHOLE_MASK:
        mask = _triangle()
    elif mask is not None or causal != NOT_CAUSAL:
        sizes = shape[axes[0]], shape[axes[2]], k.shape[axes[2]]
        mask, has_no_key = _whole_mask(mask, causal, *sizes)
    if layout == "SBHD":
        q, k, v = [t.reshape((t.shape[0], t.shape[1], -1)) for t in (q, k, v)]
    out = ops.flash_attention_score(
        q,
        k,
        v,
        shape[axes[1]],
        attn_mask=mask,
        scalar_value=shape[3] ** -0.5 if scale is None else scale,
        next_tokens=0 if causal == TOP_LEFT else _ALL_TOKENS,
        input_layout=_FLASH_LAYOUTS[layout],
        sparse_mode=mode,
    ).reshape(shape)
    return out if has_no_key is None else zeroed(out, in_layout(has_no_key, axes))


@staged
def _sparse_mode(q: Any, k: Any, axes: Shape, mask: Any, causal: int) -> int:
    if mask is None and causal == TOP_LEFT:
        return _FROM_TOP_LEFT
    each_has_a_key = 0 < q.shape[axes[2]] <= k.shape[axes[2]]
    is_triangle = mask is None and causal == BOTTOM_RIGHT and each_has_a_key
    return _FROM_BOTTOM_RIGHT if is_triangle else _WHOLE_MASK


@staged
@cache
def _triangle() -> Tensor:
    return Tensor(np.triu(np.ones((2048, 2048), bool), 1))


def _whole_mask(mask: Any, causal: int, batch: int, queries: int, keys: int) -> tuple[Any, Any]:
    """A mask of a shape that it takes, and which queries have no key, on four axes.

    It leaves the result of those undefined, so they get the first key.
    """
    if causal != NOT_CAUSAL:
        future = is_future(queries, keys, causal)
        mask = future if mask is None else ops.logical_or(mask, future)
    mask = _on_four_axes(mask)
    has_no_key = mask.all(-1, True)
    mask = ops.logical_xor(mask, ops.logical_and(has_no_key, positions(keys) == 0))
    if _is_one_matrix(mask):
        return ops.broadcast_to(mask.reshape(mask.shape[2:]), (queries, keys)), has_no_key
    return ops.broadcast_to(mask, (batch, mask.shape[1], queries, keys)), has_no_key


def _on_four_axes(x: Tensor) -> Tensor:
    return x.reshape((1, 1, 1, 1)[x.ndim :] + x.shape)


@staged
def _is_one_matrix(mask: Any) -> bool:
    return bool(mask.shape[:2] == (1, 1))


def _products(
    axes: Shape, q: Tensor, k: Tensor, v: Tensor, mask: Any, bias: Any, scale: Any, causal: int
) -> Tensor:
    q, k, v = [heads_first(t, axes) for t in (q, k, v)]
    scores = scores_of(q, k, q.shape[3] ** -0.5 if scale is None else scale)
    if mask is None and bias is None and causal == NOT_CAUSAL:
        return in_layout(weighted_sum(ops.softmax(scores), v), axes)
    shift, has_no_key = _shift(mask, bias, causal, q.shape[2], k.shape[2])
    weights = ops.softmax(scores + cast(shift, scores.dtype))
    return in_layout(zeroed(weighted_sum(weights, v), has_no_key), axes)


def _shift(mask: Any, bias: Any, causal: int, queries: int, keys: int) -> tuple[Tensor, Tensor]:
    """All that is added to the scores, which is most often far smaller, and the rows with no key.

    Each row's largest is 0, so that no row overflows 16 bits as a whole.
    """
    blocked, zero = scalar_as(-math.inf, ms.float32), scalar_as(0.0, ms.float32)
    shift = zero if bias is None else cast(bias, ms.float32)
    if mask is not None:
        shift = ops.select(mask, blocked, shift)
    if causal != NOT_CAUSAL:
        shift = ops.select(is_future(queries, keys, causal), blocked, shift)
    shift = _on_four_axes(shift)
    largest = ops.stop_gradient(ops.amax(shift, -1, True))
    has_no_key = largest == blocked
    return ops.select(has_no_key, zero, shift - ops.select(has_no_key, zero, largest)), has_no_key
