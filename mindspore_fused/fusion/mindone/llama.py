"""Llama and Qwen2, which differ in their signatures."""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import Tensor

from mindspore_fused import ops
from mindspore_fused._runtime import is_eager, staged
from mindspore_fused._runtime.between_kernels import add, append, fork, reshape, swap_heads
from mindspore_fused.fusion._change import Fused, class_name
from mindspore_fused.fusion._known_attention import KnownAttention, takes_kernel
from mindspore_fused.fusion.mindone.masks import bias_and_causal, is_additive
from mindspore_fused.fusion.mindone.parts import activation_of, is_fused_as
from mindspore_fused.ops._precision import cast

_CACHES = "mindone.transformers.cache_utils"


class RMSNorm(Fused):
    """With a `weight` and a `variance_epsilon`."""


class LlamaRMSNorm(RMSNorm):
    def construct(self: Any, hidden_states: Tensor) -> Tensor:
        x = hidden_states  # The original's last product widens it to its weight's dtype.
        x = x if x.dtype == self.weight.dtype else cast(x, ms.float32)
        return ops.rms_norm(x, self.weight, self.variance_epsilon)[0]


class Qwen2RMSNorm(RMSNorm):
    def construct(self: Any, hidden_states: Tensor) -> Tensor:
        return ops.rms_norm(hidden_states, self.weight, self.variance_epsilon)[0]


class _GatedMLP(Fused):
    def _fused_run(self: Any, x: Tensor) -> Tensor:
        activation = activation_of(self, "act_fn")
        if activation is None:
            return self._original_construct(x)
        for_gate, for_up = fork(x)
        gate, up = self.gate_proj(for_gate), self.up_proj(for_up)
        return self.down_proj(ops.gated_activation(gate, up, activation))


class LlamaMLP(_GatedMLP):
    def construct(self: Any, x: Tensor) -> Tensor:
        return self._fused_run(x)


class Qwen2MLP(_GatedMLP):
    def construct(self: Any, hidden_state: Tensor) -> Tensor:
        return self._fused_run(hidden_state)


def _updated(cache: Any, k: Tensor, v: Tensor, index: int, settings: Any) -> Any:
    """A plain cache is extended here, since its own `cat` would wait for MindSpore's queue."""
    layer = _plain_layer(cache, index) if is_eager() else None
    if layer is None:
        return cache.update(k, v, index, settings)
    layer.keys, layer.values = append(layer.keys, k, 2), append(layer.values, v, 2)
    return layer.keys, layer.values


def _plain_layer(cache: Any, index: int) -> Any:
    if class_name(type(cache)) != f"{_CACHES}.DynamicCache" or index >= len(cache.layers):
        return None
    layer = cache.layers[index]
    is_plain = class_name(type(layer)) == f"{_CACHES}.DynamicLayer" and layer.is_initialized
    return layer if is_plain else None


class _RotaryAttention(KnownAttention):
    @classmethod
    def _fused_fault(cls, cell: Any) -> str:
        chosen = cell.config._attn_implementation
        return "" if chosen == "eager" else f"its attn_implementation is {chosen!r}, not 'eager'"

    def _fused_drops(self: Any) -> bool:
        return bool(self.attention_dropout > 0)

    def _fused_is_training(self: Any) -> bool:
        return bool(self.training)

    def _fused_run(
        self: Any, x: Tensor, tables: Any, mask: Any, cache: Any, position: Any, scale: Any
    ) -> Tensor:
        batch, length, size = x.shape[0], x.shape[1], self.head_dim
        for_query, rest = fork(x)
        for_key, for_value = fork(rest)
        projected = (self.q_proj(for_query), self.k_proj(for_key), self.v_proj(for_value))
        q, k, v = [reshape(t, (batch, length, t.shape[2] // size, size)) for t in projected]
        cos, sin = [reshape(t, (t.shape[0], t.shape[1], 1, size)) for t in tables]
        q, k = [ops.rotary_position_embedding(t, cos, sin) for t in (q, k)]
        if cache is None:
            bias, causal = bias_and_causal(mask, length, length)
            out = self._fused_attend(q, k, v, bias, scale, "BSHD", causal)
        else:
            settings = {"sin": tables[1], "cos": tables[0], "cache_position": position}
            k, v = _updated(cache, swap_heads(k), swap_heads(v), self.layer_idx, settings)
            bias, causal = bias_and_causal(mask, length, k.shape[2])
            out = swap_heads(self._fused_attend(swap_heads(q), k, v, bias, scale, "BHSD", causal))
        return self.o_proj(reshape(out, (batch, length, projected[0].shape[2])))


class LlamaAttention(_RotaryAttention):
    def construct(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: Any,
        attention_mask: Any,
        past_key_values: Any = None,
        cache_position: Any = None,
        **kwargs: Any,
    ) -> Any:
        call = (hidden_states, position_embeddings, attention_mask, past_key_values, cache_position)
        is_plain = is_additive(attention_mask) and not kwargs.get("output_attentions")
        if not (is_plain and takes_kernel(self)):
            return self._original_construct(*call, **kwargs)
        return self._fused_run(*call, self.scaling), None


class Qwen2Attention(_RotaryAttention):
    def construct(
        self: Any,
        hidden_states: Tensor,
        attention_mask: Any = None,
        position_ids: Any = None,
        past_key_values: Any = None,
        output_attentions: bool = False,
        use_cache: bool = False,
        cache_position: Any = None,
        position_embeddings: Any = None,
        **kwargs: Any,
    ) -> Any:
        x, mask, cache = hidden_states, attention_mask, past_key_values
        if output_attentions or not (is_additive(mask) and takes_kernel(self)):
            rest = (output_attentions, use_cache, cache_position, position_embeddings)
            return self._original_construct(x, mask, position_ids, cache, *rest, **kwargs)
        return self._fused_run(x, position_embeddings, mask, cache, cache_position, None), None


@staged
def _adds_in_its_norm(layer: Any, attended: Any, residual: Any) -> bool:
    if not is_fused_as(layer, "post_attention_layernorm", RMSNorm):
        return False
    return bool(attended.dtype == residual.dtype == layer.post_attention_layernorm.weight.dtype)


class _DecoderLayer(Fused):
    def _fused_run(self: Any, hidden_states: Tensor, **for_attention: Any) -> tuple[Tensor, Any]:
        x, residual = fork(hidden_states)
        attended, weights = self.self_attn(hidden_states=self.input_layernorm(x), **for_attention)
        norm = self.post_attention_layernorm
        if _adds_in_its_norm(self, attended, residual):
            x, total = ops.residual_rms_norm(attended, residual, norm.weight, norm.variance_epsilon)
        else:
            total = residual + attended
            x = norm(total)
        return add(total, self.mlp(x)), weights


class LlamaDecoderLayer(_DecoderLayer):
    def construct(
        self: Any,
        hidden_states: Tensor,
        attention_mask: Any = None,
        position_ids: Any = None,
        past_key_values: Any = None,
        output_attentions: Any = False,
        use_cache: Any = False,
        cache_position: Any = None,
        position_embeddings: Any = None,
        **kwargs: Any,
    ) -> Tensor:
        return self._fused_run(
            hidden_states,
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=past_key_values,
            output_attentions=output_attentions,
            use_cache=use_cache,
            cache_position=cache_position,
            position_embeddings=position_embeddings,
            **kwargs,
        )[0]


class Qwen2DecoderLayer(_DecoderLayer):
    def construct(
        self: Any,
        hidden_states: Tensor,
        attention_mask: Any = None,
        position_ids: Any = None,
        past_key_values: Any = None,
        output_attentions: Any = False,
        use_cache: Any = False,
        cache_position: Any = None,
        position_embeddings: Any = None,
        block_tables: Any = None,
        slot_mapping: Any = None,
        freqs_cis: Any = None,
        mask: Any = None,
        batch_valid_length: Any = None,
        **kwargs: Any,
    ) -> Any:
        if block_tables is not None:
            first = (attention_mask, position_ids, past_key_values, output_attentions, use_cache)
            paged = (block_tables, slot_mapping, freqs_cis, mask, batch_valid_length)
            return self._original_construct(
                hidden_states, *first, cache_position, position_embeddings, *paged, **kwargs
            )
        out, weights = self._fused_run(
            hidden_states,
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=past_key_values,
            output_attentions=output_attentions,
            use_cache=use_cache,
            cache_position=cache_position,
            position_embeddings=position_embeddings,
            **kwargs,
        )
        return (out, weights) if output_attentions else (out,)
