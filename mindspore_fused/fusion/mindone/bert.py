"""The parts of BERT's layer around its attention."""

from __future__ import annotations

from typing import Any

from mindspore import Tensor

from mindspore_fused import ops
from mindspore_fused._runtime import staged
from mindspore_fused.fusion._change import Fused
from mindspore_fused.fusion._grafts import MintLayerNorm
from mindspore_fused.fusion.mindone.parts import activation_of, is_fused_as, is_plain_dense
from mindspore_fused.nn._dense import project


class Intermediate(Fused):
    def construct(self: Any, hidden_states: Tensor) -> Tensor:
        activation = activation_of(self, "intermediate_act_fn")
        if activation is None or not is_plain_dense(self, "dense"):
            return self._original_construct(hidden_states)
        return project(self, hidden_states, self.dense.weight, self.dense.bias, activation, "dense")


@staged
def _adds_in_its_norm(cell: Any, x: Any, residual: Any) -> bool:
    if (
        not is_fused_as(cell, "LayerNorm", MintLayerNorm)
        or len(cell.LayerNorm.normalized_shape) > 1
    ):
        return False
    return bool(x.dtype == residual.dtype and x.shape == residual.shape)


class Output(Fused):
    def construct(self: Any, hidden_states: Tensor, input_tensor: Tensor) -> Tensor:
        x, norm = self.dropout(self.dense(hidden_states)), self.LayerNorm
        if _adds_in_its_norm(self, x, input_tensor):
            return ops.residual_layer_norm(x, input_tensor, norm.weight, norm.bias, norm.eps)[0]
        return norm(x + input_tensor)
