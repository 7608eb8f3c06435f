"""GPT-2. Its norms are stock's, and its products keep MindSpore's op, for weights of (in, out)."""

from __future__ import annotations

from typing import Any, ClassVar

from mindspore import Tensor

from mindspore_fused import ops
from mindspore_fused._runtime import staged
from mindspore_fused._runtime.between_kernels import append, reshape, split, swap_heads
from mindspore_fused.fusion._change import Fused
from mindspore_fused.fusion._known_attention import KnownAttention, takes_kernel
from mindspore_fused.fusion.mindone.masks import is_additive

_HELPERS = ("_attn", "_split_heads", "_merge_heads")


class NewGELU(Fused):
    def construct(self: Any, input: Tensor) -> Tensor:
        return ops.gelu(input, approximate="tanh")


@staged
def _scale(cell: Any) -> float:
    scale = cell.head_dim**-0.5 if cell.scale_attn_weights else 1.0
    return float(scale / (cell.layer_idx + 1) if cell.scale_attn_by_inverse_layer_idx else scale)


class Attention(KnownAttention):
    _fused_parts: ClassVar[dict[str, Any]] = {}
    _fused_dropout = "attn_dropout"

    @classmethod
    def _fused_fault(cls, cell: Any) -> str:
        if cell.is_cross_attention:
            return "cross-attention is not fused"
        if replaced := [name for name in _HELPERS if name in vars(cell)]:
            return f"its {replaced[0]} was replaced"
        return super()._fused_fault(cell)

    def construct(
        self: Any,
        hidden_states: Tensor,
        layer_past: Any = None,
        attention_mask: Any = None,
        head_mask: Any = None,
        encoder_hidden_states: Any = None,
        encoder_attention_mask: Any = None,
        use_cache: Any = False,
        output_attentions: Any = False,
    ) -> Any:
        x, bias = hidden_states, attention_mask
        is_plain = head_mask is None and encoder_hidden_states is None and is_additive(bias)
        if output_attentions or not (is_plain and takes_kernel(self)):
            rest = (encoder_hidden_states, encoder_attention_mask, use_cache, output_attentions)
            return self._original_construct(x, layer_past, bias, head_mask, *rest)
        batch, length = x.shape[0], x.shape[1]
        packed = reshape(self.c_attn(x), (batch, length, 3 * self.num_heads, self.head_dim))
        q, k, v = split(packed, self.num_heads, 2)
        if layer_past is None:
            out = self._fused_attend(q, k, v, bias, _scale(self), "BSHD", True)
            present = (swap_heads(k), swap_heads(v)) if use_cache is True else None
        else:
            k = append(layer_past[0], swap_heads(k), 2)
            v = append(layer_past[1], swap_heads(v), 2)
            out = self._fused_attend(
                swap_heads(q), k, v, bias, _scale(self), "BHSD", "bottom_right"
            )
            out, present = swap_heads(out), (k, v) if use_cache is True else None
        merged = reshape(out, (batch, length, self.num_heads * self.head_dim))
        return self.resid_dropout(self.c_proj(merged)), present
