"""The float64 meanings that several suites use, under one name."""

from mindspore_fused._catalog.attention import attention
from mindspore_fused._catalog.clip import clip_by_global_norm
from mindspore_fused._catalog.dense import dense
from mindspore_fused._catalog.ema import ema
from mindspore_fused._catalog.gelu import gelu
from mindspore_fused._catalog.lars import lars, lars_gradient
from mindspore_fused._catalog.layer_norm import layer_norm

__all__ = [
    "attention",
    "clip_by_global_norm",
    "dense",
    "ema",
    "gelu",
    "lars",
    "lars_gradient",
    "layer_norm",
]
