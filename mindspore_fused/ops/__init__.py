"""Fused ops. Each runs a native kernel where there is one, and MindSpore's own ops elsewhere."""

from mindspore_fused.ops._accumulate import clip_and_accumulate
from mindspore_fused.ops._attention import attention
from mindspore_fused.ops._clip import clip_by_global_norm
from mindspore_fused.ops._cross_entropy import cross_entropy
from mindspore_fused.ops._dense import dense
from mindspore_fused.ops._ema import ema_update
from mindspore_fused.ops._gated import gated_activation, swiglu
from mindspore_fused.ops._gelu import bias_gelu, gelu
from mindspore_fused.ops._global_norm import global_norm
from mindspore_fused.ops._lars import lars_update
from mindspore_fused.ops._layer_norm import layer_norm, residual_layer_norm
from mindspore_fused.ops._linear_cross_entropy import linear_cross_entropy
from mindspore_fused.ops._rms_norm import residual_rms_norm, rms_norm
from mindspore_fused.ops._rotary import rotary_position_embedding

__all__ = [
    "attention",
    "bias_gelu",
    "clip_and_accumulate",
    "clip_by_global_norm",
    "cross_entropy",
    "dense",
    "ema_update",
    "gated_activation",
    "gelu",
    "global_norm",
    "lars_update",
    "layer_norm",
    "linear_cross_entropy",
    "residual_layer_norm",
    "residual_rms_norm",
    "rms_norm",
    "rotary_position_embedding",
    "swiglu",
]
