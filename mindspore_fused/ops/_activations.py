"""The activations of csrc/core/activation_rule.h, for fallbacks."""

from __future__ import annotations

from mindspore import Tensor, ops

from mindspore_fused._catalog.dense import ACTIVATIONS
from mindspore_fused.ops._gelu import gelu_fallback
from mindspore_fused.ops._precision import scalar_as

GELU, GELU_TANH, RELU, SILU = range(len(ACTIVATIONS))
SATURATION = 1000.0  # Beyond it every activation is ReLU, in float64 too.


def activated(z: Tensor, activation: int) -> Tensor:
    zero = scalar_as(0.0, z.dtype)
    if activation == RELU:
        return ops.select(z <= 0, zero, z)  # Stock's turns a NaN into 0.
    if activation == SILU:
        near = ops.select(ops.abs(z) > SATURATION, zero, z)
        return ops.select(z > SATURATION, z, near * ops.sigmoid(near))
    return gelu_fallback(z, None, activation == GELU_TANH)
