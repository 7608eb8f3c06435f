"""Attention in MindSpore's own ops, in float32."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from mindspore_fused._catalog.attention import BOTTOM_RIGHT, NOT_CAUSAL
from mindspore_fused._runtime import staged
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._precision import cast, compute_dtype, is_empty, scalar_as


def attention_fallback(
    axes: check.Shape,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    scale: float | None,
    causal: int,
    key_lengths: Tensor | None,
    window: int | None,
) -> tuple[Tensor]:
    if is_empty(query):
        return (query,)
    dtype = compute_dtype(query, bias)
    if is_empty(key):
        return (cast(ops.zeros_like(cast(query, dtype)), query.dtype),)
    q, k, v = [heads_first(cast(t, dtype), axes) for t in (query, key, value)]
    keys = k.shape[2]
    if key_lengths is not None or window is not None:
        mask, causal = range_mask(mask, q.shape[2], keys, causal, key_lengths, window), NOT_CAUSAL
    if key_lengths is not None:
        k, v = [zeroed(t, is_past(key_lengths, keys)) for t in (k, v)]
    out = weighted_sum(attention_weights(scores_of(q, k, scale), mask, bias, causal), v)
    if key_lengths is not None:
        out = ops.select(is_invalid(key_lengths, keys), scalar_as(math.nan, dtype), out)
    return (cast(in_layout(out, axes), query.dtype),)


def heads_first(x: Tensor, axes: check.Shape) -> Tensor:
    return ops.transpose(x, (*axes, 3))


def in_layout(x: Tensor, axes: check.Shape) -> Tensor:
    return ops.transpose(x, _inverse(axes))


def scores_of(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    if scale is None:
        q = q / ops.sqrt(ops.scalar_to_tensor(q.shape[3], q.dtype))
    else:
        q = q * scalar_as(scale, q.dtype)
    return _times_transposed(_grouped(q, k), k).reshape((*q.shape[:3], k.shape[2]))


def weighted_sum(weights: Tensor, v: Tensor) -> Tensor:
    return _times(_grouped(weights, v), v).reshape((*weights.shape[:3], v.shape[3]))


def _grouped(per_query: Tensor, per_key: Tensor) -> Tensor:
    """The queries that share a key head become more rows of one product."""
    return per_query.reshape((*per_key.shape[:2], -1, per_query.shape[3]))


_times, _times_transposed = ops.BatchMatMul(), ops.BatchMatMul(transpose_b=True)


@staged
def _inverse(axes: check.Shape) -> check.Shape:
    return (*map(axes.index, range(3)), 3)


def positions(count: int) -> Tensor:
    known = _known_positions(count)
    return ops.arange(count) if known is None else known


@staged
@lru_cache(maxsize=64)
def _known_positions(count: Any) -> Tensor | None:
    """On a GPU `ops.arange` waits for the device, to learn the size of its result."""
    return Tensor(np.arange(count)) if isinstance(count, int) else None


def is_future(queries: int, keys: int, causal: int) -> Tensor:
    last_seen = positions(queries) + (keys - queries if causal == BOTTOM_RIGHT else 0)
    return positions(keys) > last_seen.reshape(-1, 1)


def _per_item(key_lengths: Tensor) -> Tensor:
    return cast(key_lengths, ms.int64).reshape((-1, 1, 1, 1))


def is_past(key_lengths: Tensor, keys: int) -> Tensor:
    """(B, 1, Lk, 1). Blocking those keys is not enough: a weight of 0 times a NaN is a NaN."""
    return positions(keys).reshape((-1, 1)) >= _per_item(key_lengths)


def is_invalid(key_lengths: Tensor, keys: int) -> Tensor:
    """(B, 1, 1, 1). Such an item gives NaN where an error would cost a wait for the device."""
    lengths = _per_item(key_lengths)
    return ops.logical_or(lengths < 0, lengths > keys)


def zeroed(x: Tensor, where: Tensor) -> Tensor:
    return ops.select(where, scalar_as(0.0, x.dtype), x)


def range_mask(
    mask: Tensor | None,
    queries: int,
    keys: int,
    causal: int,
    key_lengths: Tensor | None,
    window: int | None,
) -> Tensor:
    """One mask for all that `mask`, `causal`, `key_lengths` and `window` block."""
    length = keys if key_lengths is None else _per_item(key_lengths)
    blocked = positions(keys) >= length
    if causal != NOT_CAUSAL:
        own_key = positions(queries).reshape((-1, 1))
        age = (own_key + (length - queries) if causal == BOTTOM_RIGHT else own_key) - positions(
            keys
        )
        blocked = ops.logical_or(blocked, age < 0)
        if window is not None:
            blocked = ops.logical_or(blocked, age >= window)
    return blocked if mask is None else ops.logical_or(blocked, mask)


def attention_weights(
    scores: Tensor, mask: Tensor | None, bias: Tensor | None, causal: int
) -> Tensor:
    """The softmax of the scores that are not blocked, or zeros in a row where all are."""
    blocked, zero = scalar_as(-math.inf, scores.dtype), scalar_as(0.0, scores.dtype)
    if bias is not None:
        scores = scores + cast(bias, scores.dtype)
    if mask is not None:
        scores = ops.select(mask, blocked, scores)
    if causal != NOT_CAUSAL:
        scores = ops.select(is_future(scores.shape[-2], scores.shape[-1], causal), blocked, scores)
    # Not MindSpore's softmax. On CPU a row of -inf corrupts the rows after it, and one eager
    # gradient over an axis of length 1 corrupts every later one in the process.
    largest = ops.stop_gradient(ops.amax(scores, -1, True))
    has_no_key = largest == blocked
    weights = ops.exp(scores - ops.select(has_no_key, zero, largest))
    return weights / (weights.sum(-1, keepdims=True) + ops.select(has_no_key, zero + 1, zero))
