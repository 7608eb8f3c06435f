"""Opt-in stand-ins for the `mint` ops that MindSpore has no CPU kernel for."""

from mindspore_fused.missing_ops._install import add_missing_cpu_ops

__all__ = ["add_missing_cpu_ops"]
