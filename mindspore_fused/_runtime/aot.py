"""Backends whose kernels are the aot entry points of one shared library."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path

from mindspore import ops
from mindspore.ops import signature

from mindspore_fused._runtime.kernel import Backend, Kernel, Op, Unavailable
from mindspore_fused._runtime.libraries import open_kernels


class LibraryBackend(Backend):
    def __init__(self, name: str, path: Path) -> None:
        super().__init__(name)
        self.path, self.library = path, open_kernels(path)

    def _launches(self, kernel_name: str) -> int:
        counter = self.library[f"{kernel_name}Launches"]
        counter.restype = ctypes.c_int64
        return int(counter())


class AotBackend(LibraryBackend):
    """Launches through `ops.Custom`."""

    def __init__(self, name: str, path: Path) -> None:
        if ":" in str(path):
            raise Unavailable(f"MindSpore cannot load {path}: install to a path without a colon")
        allowed = os.environ.get("MS_CUSTOM_AOT_WHITE_LIST")
        if allowed is not None and not path.resolve().is_relative_to(os.path.realpath(allowed)):
            raise Unavailable(f"MS_CUSTOM_AOT_WHITE_LIST excludes {path}. Set it to {path.parent}")
        super().__init__(name, path)

    def _make_op(self, kernel: Kernel) -> Op:
        bprop = kernel.gradient(self.bind) if kernel.gradient else None
        # No shape function and this attribute select the C++ one, which handles dynamic shapes.
        op = ops.Custom(f"{self.path}:{kernel.name}", None, kernel.out_dtypes, "aot", bprop=bprop)
        op.add_prim_attr("reg_op_name", kernel.name)
        if kernel.multi_output:
            op.add_prim_attr("multi_output", True)
        if kernel.writes:
            _declare_writes(op, kernel.writes)
        return op


def _declare_writes(op: ops.Custom, writes: tuple[bool, ...]) -> None:
    # Without the attribute a graph drops or reorders the op. Without the signatures it writes to
    # a cast copy under `to_float`.
    op.add_prim_attr("side_effect_mem", True)
    access = {True: signature.sig_rw.RW_WRITE, False: signature.sig_rw.RW_READ}
    op.set_signatures(
        tuple(signature.make_sig(f"x{i}", access[written]) for i, written in enumerate(writes))
    )
