"""Fused EMA, LARS, LayerNorm, GELU and attention kernels for MindSpore."""

from mindspore_fused import nn, ops, train
from mindspore_fused._runtime import explain, use_backend

__all__ = ["explain", "nn", "ops", "train", "use_backend"]
