"""Finds the native libraries, wraps them as ops, and chooses between kernel and fallback."""

from mindspore_fused._runtime import between_kernels
from mindspore_fused._runtime.amp import leaf_for_rewriting, without_amp
from mindspore_fused._runtime.autograd import is_constant, is_tracing, no_gradient
from mindspore_fused._runtime.cells import (
    PRECISION_FLAGS,
    Layout,
    adopt_members,
    bookkeeping,
    can_bypass,
    copy_cell,
    forget_graphs,
    is_persistent,
    is_wrapped,
    member_names,
    precision_flags,
    set_class,
    share_forward_hooks,
)
from mindspore_fused._runtime.choice import (
    Choice,
    choose,
    dispatch,
    dispatch_lists,
    explain,
    has_cpu_kernels,
    narrow_products,
    takes_vendors,
    use_backend,
    why_no_kernels,
)
from mindspore_fused._runtime.devices import is_ampere_or_newer, is_on_ascend, is_on_cpu
from mindspore_fused._runtime.exports import is_for_onnx
from mindspore_fused._runtime.front_end import aside, mind_ir
from mindspore_fused._runtime.interrupts import uninterrupted
from mindspore_fused._runtime.kernel import Bind, Kernel, Op, Vendor, count_of
from mindspore_fused._runtime.staging import (
    RunTimeValue,
    TensorSpec,
    compiling,
    distinct_dtypes,
    is_eager,
    shape_check,
    shapes_of,
    staged,
)
from mindspore_fused._runtime.stock import has_bfloat16, has_copy_in_place, has_leaky_sum
from mindspore_fused._runtime.targets import OWN_MEMORY, Extents, addresses, extent, why_unwritable

__all__ = [
    "OWN_MEMORY",
    "PRECISION_FLAGS",
    "Bind",
    "Choice",
    "Extents",
    "Kernel",
    "Layout",
    "Op",
    "RunTimeValue",
    "TensorSpec",
    "Vendor",
    "addresses",
    "adopt_members",
    "aside",
    "between_kernels",
    "bookkeeping",
    "can_bypass",
    "choose",
    "compiling",
    "copy_cell",
    "count_of",
    "dispatch",
    "dispatch_lists",
    "distinct_dtypes",
    "explain",
    "extent",
    "forget_graphs",
    "has_bfloat16",
    "has_copy_in_place",
    "has_cpu_kernels",
    "has_leaky_sum",
    "is_ampere_or_newer",
    "is_constant",
    "is_eager",
    "is_for_onnx",
    "is_on_ascend",
    "is_on_cpu",
    "is_persistent",
    "is_tracing",
    "is_wrapped",
    "leaf_for_rewriting",
    "member_names",
    "mind_ir",
    "narrow_products",
    "no_gradient",
    "precision_flags",
    "set_class",
    "shape_check",
    "shapes_of",
    "share_forward_hooks",
    "staged",
    "takes_vendors",
    "uninterrupted",
    "use_backend",
    "why_no_kernels",
    "why_unwritable",
    "without_amp",
]
