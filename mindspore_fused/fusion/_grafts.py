"""The `construct` that each foreign class gets. `self` has that class's attributes."""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import Tensor

from mindspore_fused import ops
from mindspore_fused._runtime import leaf_for_rewriting, staged, without_amp
from mindspore_fused.fusion._change import Fused
from mindspore_fused.nn._attention import say_once_that_attention_is_slow
from mindspore_fused.ops._precision import cast


@leaf_for_rewriting
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    return ops.gelu(input, approximate=approximate)


@leaf_for_rewriting
def tanh_gelu(input: Tensor, approximate: str = "tanh") -> Tensor:
    return ops.gelu(input, approximate=approximate)


class MintLayerNorm(Fused):
    def construct(self: Any, input: Tensor) -> Tensor:
        return ops.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class MintGELU(Fused):
    def construct(self: Any, input: Tensor) -> Tensor:
        return ops.gelu(input, approximate=self.approximate)


class StockGELU(Fused):
    def construct(self: Any, x: Tensor) -> Tensor:
        return ops.gelu(x, approximate=self.approximate)


@staged
def _result_dtype(dtypes: tuple[tuple[Any, Any], ...], x: Any) -> Any:
    return dict(dtypes).get(x.dtype, x.dtype)


def _as_result(dtypes: Any, args: Any, kwargs: Any) -> Tensor:
    x = args[0] if args else tuple(kwargs.values())[0]  # noqa: RUF015 (a graph has no `next`)
    return without_amp(cast, x, _result_dtype(dtypes, x))


class ExpandedLayerNorm(Fused):
    def construct(self: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
        x = _as_result(self._fused_dtypes, args, kwargs)
        return ops.layer_norm(
            x, x.shape[-1:], self._fused_weight, self._fused_bias, self._fused_eps
        )


class ExpandedGELU(Fused):
    def construct(self: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
        return ops.gelu(_as_result(self._fused_dtypes, args, kwargs), approximate=self._fused_form)


def _drops(dropout: Any) -> bool:
    rate = 1 - dropout.keep_prob if dropout.p is None else dropout.p
    return dropout.training and rate > 0 and say_once_that_attention_is_slow("dropout")


class MindcvAttention(Fused):
    def construct(self: Any, x: Tensor) -> Tensor:
        if _drops(self.attn_drop):
            return self._original_construct(x)
        packed = self.qkv(x).reshape(x.shape[0], x.shape[1], 3 * self.num_heads, self.head_dim)
        q, k, v = ms.ops.split(packed, self.num_heads, 2)
        q, k = cast(self.q_norm(q), v.dtype), cast(self.k_norm(k), v.dtype)
        out = ops.attention(q, k, v, scale=self._fused_scale, layout="BSHD")
        return self.proj_drop(self.proj(out.reshape(x.shape)))


class MindoneBertAttention(Fused):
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
        is_additive = bias is None or bias.dtype in (ms.float32, ms.float16, ms.bfloat16)
        if not (is_plain and is_additive) or output_attentions or _drops(self.dropout):
            rest = (
                encoder_hidden_states,
                encoder_attention_mask,
                past_key_value,
                output_attentions,
            )
            return self._original_construct(x, bias, head_mask, *rest)
        heads = (x.shape[0], x.shape[1], self.num_attention_heads, self.attention_head_size)
        q, k, v = (
            self.query(x).reshape(heads),
            self.key(x).reshape(heads),
            self.value(x).reshape(heads),
        )
        out = ops.attention(q, k, v, None, bias, layout="BSHD")
        return (out.reshape(x.shape[0], x.shape[1], self.all_head_size),)


class Replaced(Fused):
    """Runs the Cell that a user's builder made. That is no child, which would add its names."""

    def construct(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._fused_replacement(*args, **kwargs)

    # set_train() and to_float() arrive here.
    def add_flags_recursive(self: Any, **flags: Any) -> Any:
        self._fused_replacement.add_flags_recursive(**flags)
        return super().add_flags_recursive(**flags)  # type: ignore[misc]
