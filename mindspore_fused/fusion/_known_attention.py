"""The `construct` of other libraries' attention. `self` has that class's attributes.

Each calls the projections as the original does, and stands in only for the parts in `_fused_parts`.
"""

from __future__ import annotations

from functools import cache
from typing import Any, ClassVar

import mindspore as ms
from mindspore import Tensor, nn

from mindspore_fused import ops
from mindspore_fused._runtime import is_wrapped, staged
from mindspore_fused._runtime.between_kernels import reshape, split
from mindspore_fused.fusion._change import Fused, skips_dropout
from mindspore_fused.fusion.reading.settings import describe
from mindspore_fused.nn._attention import say_once_that_attention_is_slow
from mindspore_fused.nn._dense import compute_dtype_of
from mindspore_fused.ops._precision import cast

ADDITIVE_DTYPES = (ms.float32, ms.float16, ms.bfloat16)


def _is_plain(part: Any, kind: Any) -> bool:
    return (
        isinstance(part, kind) and type(part).construct is kind.construct and not is_wrapped(part)
    )


def _is_as_built(part: Any, built: Any) -> bool:
    if built is nn.Dropout:
        return _is_plain(part, nn.Dropout)
    if built is nn.Softmax:
        return _is_plain(part, nn.Softmax) and _is_as_built(part.softmax, ms.ops.Softmax)
    return describe(part) == _described(built)


@cache
def _described(make: Any) -> Any:
    return describe(make())


class KnownAttention(Fused):
    _fused_parts: ClassVar[dict[str, Any]]
    _fused_dropout: ClassVar[str]

    @classmethod
    def _fused_fault(cls, cell: Any) -> str:
        parts = {**cls._fused_parts, cls._fused_dropout: nn.Dropout}
        changed = [
            name for name, built in parts.items() if not _is_as_built(getattr(cell, name), built)
        ]
        return f"its {changed[0]} was replaced, or has a hook" if changed else ""

    def _fused_drops(self: Any) -> bool:
        dropout = getattr(self, self._fused_dropout)
        return isinstance(dropout, nn.Dropout) and dropout.keep_prob != 1 and dropout.p != 0

    def _fused_is_training(self: Any) -> bool:
        return bool(getattr(self, self._fused_dropout).training)

    def _fused_attend(
        self: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Any,
        scale: Any,
        layout: str,
        causal: Any = False,
    ) -> Tensor:
        k, v, dtype = cast(k, q.dtype), cast(v, q.dtype), compute_dtype_of(self)
        return ops.attention(
            q, k, v, None, bias, causal=causal, scale=scale, layout=layout, compute_dtype=dtype
        )


@staged
def takes_kernel(cell: Any) -> bool:
    if cell._fused_fault(cell):
        return False
    drops = cell._fused_is_training() and cell._fused_drops()
    return not (drops and not skips_dropout(cell) and say_once_that_attention_is_slow("dropout"))


@staged
def _scale(cell: Any) -> float:
    return float(cell.scale)


def _has_one_scale(cell: Any) -> bool:
    is_constant = isinstance(cell.scale, Tensor) and not isinstance(cell.scale, ms.Parameter)
    return isinstance(cell.scale, (int, float)) or (is_constant and cell.scale.size == 1)


class _Mindcv(KnownAttention):
    _fused_dropout = "attn_drop"

    @classmethod
    def _fused_fault(cls, cell: Any) -> str:
        return super()._fused_fault(cell) if _has_one_scale(cell) else "its scale is no constant"


class MindcvViT(_Mindcv):
    _fused_parts: ClassVar[dict[str, Any]] = {
        "mul": ms.ops.Mul,
        "reshape": ms.ops.Reshape,
        "transpose": ms.ops.Transpose,
        "unstack": ms.ops.Unstack,
        "q_matmul_k": lambda: ms.ops.BatchMatMul(transpose_b=True),
        "attn_matmul_v": ms.ops.BatchMatMul,
    }

    def construct(self: Any, x: Tensor) -> Tensor:
        if not takes_kernel(self):
            return self._original_construct(x)
        packed = reshape(self.qkv(x), (x.shape[0], x.shape[1], 3 * self.num_heads, self.head_dim))
        q, k, v = split(packed, self.num_heads, 2)
        layout = "BSHD"
        if _normalises_heads(self):  # Those Cells must see the shapes that they always saw.
            q, k, v = [t.transpose(0, 2, 1, 3) for t in (q, k, v)]
            q, k, layout = cast(self.q_norm(q), v.dtype), cast(self.k_norm(k), v.dtype), "BHSD"
        out = self._fused_attend(q, k, v, None, _scale(self), layout)
        out = out if layout == "BSHD" else out.transpose(0, 2, 1, 3)
        return self.proj_drop(self.proj(reshape(out, x.shape)))


@staged
def _normalises_heads(cell: Any) -> bool:
    return not (_is_plain(cell.q_norm, nn.Identity) and _is_plain(cell.k_norm, nn.Identity))


class MindcvSwin(_Mindcv):
    _fused_parts: ClassVar[dict[str, Any]] = {
        "softmax": nn.Softmax,
        "batch_matmul": ms.ops.BatchMatMul,
    }

    def construct(self: Any, x: Tensor, mask: Tensor | None = None) -> Tensor:
        is_shift = mask is None or (
            mask.ndim == 5 and mask.shape[0] == 1 and mask.dtype in ADDITIVE_DTYPES
        )
        if not (is_shift and takes_kernel(self)):
            return self._original_construct(x, mask)
        heads = (x.shape[0], x.shape[1], self.num_heads, x.shape[2] // self.num_heads)
        q, k, v = reshape(self.q(x), heads), reshape(self.k(x), heads), reshape(self.v(x), heads)
        bias = self.relative_bias()
        if mask is not None:  # Each window of an image has its own, and the images share them.
            bias = ms.ops.tile(bias + mask[0], (x.shape[0] // mask.shape[1], 1, 1, 1))
        out = self._fused_attend(q, k, v, bias, _scale(self), "BSHD")
        return self.proj_drop(self.proj(reshape(out, x.shape)))


class MindoneBert(KnownAttention):
    _fused_parts: ClassVar[dict[str, Any]] = {}
    _fused_dropout = "dropout"

    @classmethod
    def _fused_fault(cls, cell: Any) -> str:
        if cell.is_decoder or cell.position_embedding_type != "absolute":
            return "a decoder's cache and relative positions are not fused"
        if "transpose_for_scores" in vars(cell):
            return "its transpose_for_scores was replaced"
        return super()._fused_fault(cell)

    def construct(
        self: Any,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        head_mask: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        past_key_value: Any = None,
        output_attentions: bool = False,
    ) -> Any:
        x, bias = hidden_states, attention_mask
        is_plain = head_mask is None and encoder_hidden_states is None and past_key_value is None
        is_additive = bias is None or bias.dtype in ADDITIVE_DTYPES
        if not (is_plain and is_additive) or output_attentions or not takes_kernel(self):
            rest = (
                encoder_hidden_states,
                encoder_attention_mask,
                past_key_value,
                output_attentions,
            )
            return self._original_construct(x, bias, head_mask, *rest)
        heads = (x.shape[0], x.shape[1], self.num_attention_heads, self.attention_head_size)
        q, k, v = [reshape(t, heads) for t in (self.query(x), self.key(x), self.value(x))]
        out = self._fused_attend(q, k, v, bias, None, "BSHD")
        return (reshape(out, (x.shape[0], x.shape[1], self.all_head_size)),)
