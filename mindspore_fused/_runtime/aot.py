"""Backends whose kernels are the aot entry points of one shared library."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from mindspore import ops

from mindspore_fused._runtime.backend import Backend
from mindspore_fused._runtime.kernel import Kernel, Op
from mindspore_fused._runtime.libraries import Unavailable
from mindspore_fused._runtime.private_apis import SignatureAccess, TensorType, make_signature


class AotBackend(Backend):
    """Launches through `ops.Custom`."""

    def __init__(self, name: str, path: Path) -> None:
        if ":" in str(path):
            raise Unavailable(f"MindSpore cannot load {path}: install to a path without a colon")
        allowed = os.environ.get("MS_CUSTOM_AOT_WHITE_LIST")
        if allowed is not None and not path.resolve().is_relative_to(os.path.realpath(allowed)):
            raise Unavailable(f"MS_CUSTOM_AOT_WHITE_LIST excludes {path}. Set it to {path.parent}")
        super().__init__(name, path)

    def _make_op(self, kernel: Kernel) -> Op:
        def out_types(*types: Any) -> Any:
            # Given a bare dtype, a graph would take a 0-d output for a Python number.
            found = [
                t if isinstance(t, TensorType) else TensorType(t) for t in kernel.out_dtypes(types)
            ]
            return tuple(found) if kernel.signature.has_several_outputs else found[0]

        # No shape function and this attribute select the C++ one, which handles dynamic shapes.
        op = ops.Custom(
            f"{self.path}:{kernel.name}", None, out_types, "aot", bprop=kernel.bprop(self.bind)
        )
        op.add_prim_attr("reg_op_name", kernel.name)
        if kernel.signature.has_several_outputs:
            op.add_prim_attr("multi_output", True)
        if kernel.signature.has_lists:  # Else a graph takes one length's bprop for another's.
            op.add_prim_attr("list_length", kernel.length)
        if kernel.writes:
            _declare_writes(op, kernel.writes)
        return op


def _declare_writes(op: ops.Custom, writes: tuple[bool, ...]) -> None:
    # Without the attribute a graph drops or reorders the op. Without the signatures it writes to
    # a cast copy under `to_float`.
    op.add_prim_attr("side_effect_mem", True)
    access = {True: SignatureAccess.RW_WRITE, False: SignatureAccess.RW_READ}
    op.set_signatures(
        tuple(make_signature(f"x{i}", access[written]) for i, written in enumerate(writes))
    )
