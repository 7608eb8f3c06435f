"""Multi-head attention as a Cell."""

from __future__ import annotations

import warnings
from functools import cache
from typing import Any

import mindspore as ms
from mindspore import Tensor, nn

from mindspore_fused import ops
from mindspore_fused._runtime import is_eager, leaf_for_rewriting, shape_check, staged, without_amp
from mindspore_fused._runtime.between_kernels import reshape, split
from mindspore_fused.nn._dense import compute_dtype_of, project
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._attention_fallback import attention_weights
from mindspore_fused.ops._numbers import as_number
from mindspore_fused.ops._precision import cast, compute_dtype
from mindspore_fused.ops._slices import row_of

_times, _times_transposed = ms.ops.BatchMatMul(), ms.ops.BatchMatMul(transpose_b=True)


@staged
@cache
def say_once_that_attention_is_slow(cause: str) -> bool:
    cure = "Set its attention dropout to 0, or fuse with attention_dropout=False,"
    if cause == "need_weights":
        cure = "Pass need_weights=False"
    warnings.warn(
        f"attention runs on pure ops because of {cause}. {cure} for the fast path", stacklevel=2
    )
    return True


@leaf_for_rewriting
class MultiheadAttention(nn.MultiheadAttention):
    """Stock's arguments, Parameters and results. The fast path needs `need_weights=False`, and no
    dropout in training. In a bool mask, True means blocked."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        has_bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        dtype: Any = ms.float32,
    ) -> None:
        super().__init__(
            check.count("embed_dim", embed_dim, 1),
            check.count("num_heads", num_heads, 1),
            dropout=check.number("dropout", 0.0 if dropout is False else as_number(dropout), 0, 1),
            has_bias=has_bias,
            add_bias_kv=add_bias_kv,
            add_zero_attn=add_zero_attn,
            kdim=kdim,
            vdim=vdim,
            batch_first=batch_first,
            dtype=dtype,
        )

    # Stock's notes whether the inputs were one Tensor, and a graph keeps that for later calls.
    __call__ = nn.Cell.__call__

    def construct(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
    ) -> tuple[Tensor, ...]:
        _require_floats(query, key, value)
        _require_input("query", query.shape, query.ndim, self.embed_dim)
        is_packed = self.in_proj_weight is not None
        _require_input(
            "key",
            key.shape,
            query.ndim,
            self.embed_dim if is_packed else self.k_proj_weight.shape[1],
        )
        value_width = self.embed_dim if is_packed else self.v_proj_weight.shape[1]
        check.require_shape("value", value.shape, (*key.shape[:-1], value_width))
        if is_eager() and _are_one(query, key, value):  # A graph cannot tell.
            q, k, v = self._project_packed(query)
        else:
            q, k, v = self._project(query, key, value)
        out, weights = self._attend(q, k, v, key_padding_mask, attn_mask, need_weights)
        if not need_weights:
            return (out,)
        weights = cast(weights.mean(1) if average_attn_weights else weights, out.dtype)
        return out, weights if query.ndim == 3 else row_of(weights, 0)

    def _attend_to_itself(self, x: Tensor, key_padding_mask: Any, attn_mask: Any) -> Tensor:
        _require_input("src", x.shape, x.ndim, self.embed_dim)
        q, k, v = self._project_packed(x)
        return self._attend(q, k, v, key_padding_mask, attn_mask, False)[0]

    def _project_packed(self, x: Tensor) -> tuple[Tensor, ...]:
        return split(project(self, x, self.in_proj_weight, self.in_proj_bias), self.embed_dim, -1)

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        weights: Any = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        biases: Any = (None,) * 3
        if self.in_proj_weight is not None:
            weights = split(self.in_proj_weight, self.embed_dim, 0)
        if self.in_proj_bias is not None:
            biases = split(self.in_proj_bias, self.embed_dim, 0)
        inputs = (query, key, value)
        return tuple([project(self, inputs[i], weights[i], biases[i]) for i in range(3)])

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, padding: Any, attn_mask: Any, need_weights: bool
    ) -> tuple[Tensor, Any]:
        shape, is_batched = q.shape, q.ndim == 3
        along = 1 if self.batch_first and is_batched else 0  # The sequence's axis.
        heads = (self.num_heads, self.embed_dim // self.num_heads)
        q, k, v = [
            reshape(t, (t.shape[0], t.shape[1] if is_batched else 1, *heads)) for t in (q, k, v)
        ]
        scores = (q.shape[1 - along], self.num_heads, q.shape[along], k.shape[along])
        mask, bias = _masks(padding, attn_mask, scores, is_batched)
        if self.bias_k is not None:
            k, v = _with_row(k, self.bias_k, along), _with_row(v, self.bias_v, along)
            mask, bias = _with_open_key(mask), _with_open_key(bias)
        if self.add_zero_attn:
            zeros = ms.ops.zeros(heads, k.dtype)
            k, v = _with_row(k, zeros, along), _with_row(v, zeros, along)
            mask, bias = _with_open_key(mask), _with_open_key(bias)

        dropout = self.dropout if self.training else 0.0
        if need_weights or dropout > 0:
            say_once_that_attention_is_slow("dropout" if dropout > 0 else "need_weights")
            out, weights = without_amp(_with_weights, q, k, v, mask, bias, along, dropout)
        else:
            layout, dtype = "BSHD" if along else "SBHD", compute_dtype_of(self)
            out = ops.attention(q, k, v, mask, bias, layout=layout, compute_dtype=dtype)
            weights = None
        return project(self, reshape(out, shape), self.out_proj.weight, self.out_proj.bias), weights


def _are_one(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return query is key and key is value


@staged
def _require_floats(query: Any, key: Any, value: Any) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check.require_float(name, tensor)


@shape_check
def _require_input(name: str, shape: check.Shape, rank: int, width: int) -> bool:
    if rank not in (2, 3) or len(shape) != rank:
        raise ValueError(
            f"{name} must have 2 or 3 dimensions, as all inputs alike, not shape {shape}"
        )
    if shape[-1] != width:
        raise ValueError(f"{name} must have {width} features, but has shape {shape}")
    return True


@staged
def _blocks(name: str, mask: Any) -> bool:
    """Whether a mask says what is blocked. A float one is added to the scores."""
    if getattr(mask, "dtype", None) in (ms.bool_, ms.uint8):
        return True
    if getattr(mask, "dtype", None) not in check.FLOATS:
        raise ValueError(f"{name} must be a bool or float Tensor")
    return False


def _masks(padding: Any, attn_mask: Any, scores: check.Shape, is_batched: bool) -> tuple[Any, Any]:
    batch, heads, queries, keys = scores
    given: tuple[Any, ...] = ()
    if padding is not None:
        check.require_shape(
            "key_padding_mask", padding.shape, (batch, keys) if is_batched else (keys,)
        )
        given += (("key_padding_mask", reshape(padding, (batch, 1, 1, keys))),)
    if attn_mask is not None:
        is_shared = attn_mask.ndim == 2
        wanted = (queries, keys) if is_shared else (batch * heads, queries, keys)
        check.require_shape("attn_mask", attn_mask.shape, wanted)
        given += (("attn_mask", attn_mask if is_shared else reshape(attn_mask, scores)),)
    mask, bias = None, None
    # As in stock, beside a bool attn_mask a float padding mask blocks wherever it is not 0.
    all_block = attn_mask is not None and _blocks("attn_mask", attn_mask)
    for name, one in given:
        if _blocks(name, one) or all_block:
            mask = (
                cast(one, ms.bool_)
                if mask is None
                else ms.ops.logical_or(mask, cast(one, ms.bool_))
            )
        else:
            bias = one if bias is None else bias + one
    return mask, bias


def _with_row(x: Tensor, row: Tensor, along: int) -> Tensor:
    shape = (x.shape[0], 1) if along else (1, x.shape[1])
    rows = ms.ops.broadcast_to(
        cast(row, x.dtype).reshape((1, 1, *x.shape[2:])), (*shape, *x.shape[2:])
    )
    return ms.ops.cat((x, rows), along)


def _with_open_key(mask: Tensor | None) -> Tensor | None:
    if mask is None:
        return None
    return ms.ops.cat((mask, ms.ops.zeros((*mask.shape[:-1], 1), mask.dtype)), -1)


def _with_weights(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, bias: Any, along: int, dropout: float
) -> tuple[Tensor, Tensor]:
    given, dtype = q.dtype, compute_dtype(q)
    there, back = ((0, 2, 1, 3), (0, 2, 1, 3)) if along else ((1, 2, 0, 3), (2, 0, 1, 3))
    q, k, v = [cast(t, dtype).transpose(there) for t in (q, k, v)]
    weights = attention_weights(_times_transposed(q * q.shape[-1] ** -0.5, k), mask, bias, 0)
    if dropout > 0:
        weights = ms.ops.dropout(weights, dropout) if dropout < 1 else weights * 0
    return cast(_times(weights, v).transpose(back), given), weights
