"""Finds the native libraries, wraps them as ops, and chooses between kernel and fallback."""

from mindspore_fused._runtime.cells import can_bypass, forget_graphs, set_class
from mindspore_fused._runtime.choice import (
    Choice,
    choose,
    dispatch,
    explain,
    use_backend,
    why_no_kernels,
)
from mindspore_fused._runtime.cpu import empty_on_host
from mindspore_fused._runtime.devices import is_on_cpu
from mindspore_fused._runtime.kernel import Bind, Kernel, Op
from mindspore_fused._runtime.staging import (
    RunTimeValue,
    TensorSpec,
    is_constant,
    is_eager,
    leaf_for_rewriting,
    no_gradient,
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
    "can_bypass",
    "choose",
    "dispatch",
    "empty_on_host",
    "explain",
    "forget_graphs",
    "is_constant",
    "is_eager",
    "is_on_cpu",
    "leaf_for_rewriting",
    "no_gradient",
    "set_class",
    "shape_check",
    "staged",
    "use_backend",
    "why_no_kernels",
    "without_amp",
]
