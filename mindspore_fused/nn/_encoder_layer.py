"""A transformer's encoder layer."""

from __future__ import annotations

from typing import Any, Callable

import mindspore as ms
from mindspore import Tensor, nn

from mindspore_fused import ops
from mindspore_fused._runtime import can_bypass, leaf_for_rewriting, staged
from mindspore_fused._runtime.between_kernels import add, fork
from mindspore_fused.nn._attention import MultiheadAttention
from mindspore_fused.nn._dense import Dense, epilogue_for, is_product_and_bias, project
from mindspore_fused.nn._layers import GELU, LayerNorm, norm_settings
from mindspore_fused.ops._numbers import as_number


@leaf_for_rewriting
class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    """Stock's arguments, Parameters and results. Attention is fused unless it must drop out."""

    activation: Any

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | nn.Cell | Callable[[Tensor], Tensor] = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        dtype: Any = ms.float32,
    ) -> None:
        is_own = isinstance(activation, (nn.ReLU, nn.GELU, GELU)) or activation is ops.gelu
        super().__init__(
            d_model,
            as_number(nhead),
            dim_feedforward=dim_feedforward,
            dropout=dropout,
            activation="gelu" if is_own else activation,  # Stock documents Cells, but refuses them.
            layer_norm_eps=as_number(layer_norm_eps),
            batch_first=batch_first,
            norm_first=norm_first,
            dtype=dtype,
        )
        if is_own:
            self.activation = self.activation1 = activation
        self.self_attn.__class__ = MultiheadAttention
        self.dense1.__class__ = self.dense2.__class__ = Dense
        self.norm1.__class__ = self.norm2.__class__ = LayerNorm

    def construct(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
    ) -> Tensor:
        src, residual = fork(src)
        if self.norm_first:
            attended = self._sa_block(self.norm1(src), src_mask, src_key_padding_mask)
            normalized, total = self._add_and_normalize("norm2", attended, residual)
            return add(total, self._ff_block(normalized))
        attended = self._sa_block(src, src_mask, src_key_padding_mask)
        x, residual = fork(self._add_and_normalize("norm1", attended, residual)[0])
        return self._add_and_normalize("norm2", self._ff_block(x), residual)[0]

    def _sa_block(self, x: Tensor, attn_mask: Any, key_padding_mask: Any) -> Tensor:
        if _is_plain(self, "self_attn"):
            return self.dropout1(self.self_attn._attend_to_itself(x, key_padding_mask, attn_mask))
        attended = self.self_attn(
            x, x, x, attn_mask=attn_mask, key_padding_mask=key_padding_mask, need_weights=False
        )
        return self.dropout1(attended[0])

    def _ff_block(self, x: Tensor) -> Tensor:
        name = epilogue_for(self)
        if name is not None and _is_plain(self, "dense1"):
            x = project(self, x, self.dense1.weight, self.dense1.bias, name, "dense1")
        elif name == "gelu" or name == "gelu_tanh":
            x = ops.gelu(self.dense1(x), "none" if name == "gelu" else "tanh")
        else:
            x = self.activation(self.dense1(x))
        return self.dropout2(self.dense2(self.dropout(x)))

    def _add_and_normalize(self, name: str, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        norm = getattr(self, name)
        if _is_plain(self, name):
            eps = _epsilon(self, name)
            return ops.residual_layer_norm(x, residual, norm.gamma, norm.beta, eps)
        total = x + residual
        return norm(total), total


@staged
def _is_plain(layer: nn.Cell, name: str) -> bool:
    """Whether the layer may compute a part itself. Users and amp may have changed or wrapped it."""
    part = getattr(layer, name)
    if name.startswith("norm"):
        is_as_built = type(part) is LayerNorm and norm_settings(part)[:2] == (-1, -1)
    elif name == "dense1":
        is_as_built = type(part) in (nn.Dense, Dense) and is_product_and_bias(part)
    else:
        is_as_built = type(part) is MultiheadAttention
    return is_as_built and can_bypass(part, layer)


@staged
def _epsilon(layer: nn.Cell, name: str) -> float:
    return float(norm_settings(getattr(layer, name))[2])
