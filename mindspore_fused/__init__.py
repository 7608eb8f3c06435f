"""Fused EMA, LARS, LayerNorm, GELU and attention kernels for MindSpore."""

from mindspore_fused import nn, ops
from mindspore_fused._runtime import explain, use_backend

__all__ = ["explain", "nn", "ops", "use_backend"]
