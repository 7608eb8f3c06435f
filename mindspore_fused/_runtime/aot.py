"""Backends whose kernels are the aot entry points of one shared library."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Callable

import mindspore as ms
from mindspore import ops

from mindspore_fused._runtime.backend import Backend
from mindspore_fused._runtime.dtypes import BY_NAME
from mindspore_fused._runtime.kernel import Bind, Kernel, Op
from mindspore_fused._runtime.libraries import Unavailable
from mindspore_fused._runtime.private_apis import (
    SignatureAccess,
    TensorType,
    make_signature,
    type_to_type_id,
)
from mindspore_fused._runtime.scalars import scalar_tensor


class AotBackend(Backend):
    """Launches through `ops.Custom`."""

    def __init__(self, name: str, path: Path) -> None:
        if ":" in str(path):
            raise Unavailable(f"MindSpore cannot load {path}: install to a path without a colon")
        allowed = os.environ.get("MS_CUSTOM_AOT_WHITE_LIST")
        if allowed is not None and not path.resolve().is_relative_to(os.path.realpath(allowed)):
            raise Unavailable(f"MS_CUSTOM_AOT_WHITE_LIST excludes {path}. Set it to {path.parent}")
        super().__init__(name, path)
        self._ops_typed_in_cpp: dict[Kernel, Op] = {}

    def _make_op(self, kernel: Kernel) -> Op:
        def out_types(*types: Any) -> Any:
            # Given a bare dtype, a graph would take a 0-d output for a Python number.
            found = [
                t if isinstance(t, TensorType) else TensorType(t) for t in kernel.out_dtypes(types)
            ]
            return tuple(found) if kernel.signature.has_several_outputs else found[0]

        return self._custom(kernel, out_types, self.bind)

    def _call_through_mindspore(self, kernel: Kernel, *inputs: Any) -> Any:
        if ms.get_current_device().device_target != "CPU":
            # An int selects among a kernel's few variants, so its values need no such care.
            inputs = tuple(scalar_tensor(x) if isinstance(x, float) else x for x in inputs)
        return super()._call_through_mindspore(kernel, *inputs)

    def bind_compiled(self, kernel: Kernel, tensors: Sequence[Any]) -> Op:
        """Lets C++ give the dtypes, unless an output may be 0-d, which that would make a number.

        A graph that returns a dict, a None or a dtype infers its ops again while it runs, and
        crashes on one whose dtypes come from Python.
        """
        takes_0d = any(tensor is not None and not tensor.shape for tensor in tensors)
        if takes_0d and any(output.like for output in kernel.signature.outputs.values()):
            return self.bind(kernel)
        return self._bind_typed_in_cpp(kernel)

    def _bind_typed_in_cpp(self, kernel: Kernel) -> Op:
        if kernel not in self._ops_typed_in_cpp:
            self._declare_output_types(kernel)
            self._ops_typed_in_cpp[kernel] = self._custom(kernel, None, self._bind_typed_in_cpp)
        return self._ops_typed_in_cpp[kernel]

    def _declare_output_types(self, kernel: Kernel) -> None:
        models = [
            model if isinstance(model, int) else -type_to_type_id(BY_NAME[model.dtype])
            for model in kernel.output_models
        ]
        array = (ctypes.c_int * len(models))(*models)
        self.library.DeclareOutputTypes(kernel.name.encode(), array, len(models))

    def _custom(self, kernel: Kernel, out_types: Callable[..., Any] | None, bind: Bind) -> Op:
        # No shape function and this attribute select the C++ one, which handles dynamic shapes.
        op = ops.Custom(
            f"{self.path}:{kernel.name}", None, out_types, "aot", bprop=kernel.bprop(bind)
        )
        op.add_prim_attr("reg_op_name", kernel.name)
        if kernel.signature.has_several_outputs:
            op.add_prim_attr("multi_output", True)
        if kernel.signature.has_lists:  # Else a graph takes one length's bprop for another's.
            op.add_prim_attr("list_length", kernel.length)
        if kernel.writes:
            declare_writes(op, kernel.writes)
        return op


def declare_writes(op: ops.Primitive, writes: Sequence[bool]) -> None:
    # Without the attribute a graph drops or reorders the op. Without the signatures it writes to
    # a cast copy under `to_float`.
    op.add_prim_attr("side_effect_mem", True)
    access = {True: SignatureAccess.RW_WRITE, False: SignatureAccess.RW_READ}
    op.set_signatures(
        tuple(make_signature(f"x{i}", access[written]) for i, written in enumerate(writes))
    )
