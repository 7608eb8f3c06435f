"""Fused kernels for optimizers, norms, activations, attention and losses in MindSpore."""

from mindspore_fused import benchmark, nn, ops, train
from mindspore_fused._runtime import explain, use_backend
from mindspore_fused.fusion import fuse, register_fusion
from mindspore_fused.missing_ops import add_missing_cpu_ops

__all__ = [
    "add_missing_cpu_ops",
    "benchmark",
    "explain",
    "fuse",
    "nn",
    "ops",
    "register_fusion",
    "train",
    "use_backend",
]
