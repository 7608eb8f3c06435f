"""Cells and optimizers with the signatures and checkpoint keys of their `mindspore.nn` twins."""

from mindspore_fused.nn._attention import MultiheadAttention
from mindspore_fused.nn._cross_entropy import CrossEntropyLoss
from mindspore_fused.nn._dense import Dense
from mindspore_fused.nn._ema import EMA
from mindspore_fused.nn._encoder_layer import TransformerEncoderLayer
from mindspore_fused.nn._fused_optimizer import FusedOptimizer
from mindspore_fused.nn._lars import LARS
from mindspore_fused.nn._layers import GELU, LayerNorm, RMSNorm

__all__ = [
    "EMA",
    "GELU",
    "LARS",
    "CrossEntropyLoss",
    "Dense",
    "FusedOptimizer",
    "LayerNorm",
    "MultiheadAttention",
    "RMSNorm",
    "TransformerEncoderLayer",
]
