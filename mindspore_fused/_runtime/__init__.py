"""Finds the native libraries, wraps them as ops, and chooses between kernel and fallback."""

from mindspore_fused._runtime.choice import Choice, choose, dispatch, explain, use_backend
from mindspore_fused._runtime.kernel import Bind, Kernel, Op
from mindspore_fused._runtime.staging import (
    RunTimeValue,
    TensorSpec,
    is_constant,
    is_eager,
    leaf_for_rewriting,
    shape_check,
    staged,
    without_amp,
)

__all__ = [
    "Bind",
    "Choice",
    "Kernel",
    "Op",
    "RunTimeValue",
    "TensorSpec",
    "choose",
    "dispatch",
    "explain",
    "is_constant",
    "is_eager",
    "leaf_for_rewriting",
    "shape_check",
    "staged",
    "use_backend",
    "without_amp",
]
