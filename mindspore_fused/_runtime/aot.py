"""Backends whose kernels are the aot entry points of one shared library."""

from __future__ import annotations

import ctypes
from pathlib import Path

from mindspore import ops
from mindspore.ops import signature

from mindspore_fused._runtime.kernel import Backend, Kernel, Op, Unavailable

PACKAGE = Path(__file__).resolve().parent.parent


class LibraryBackend(Backend):
    def __init__(self, name: str, path: Path) -> None:
        if ":" in str(path):
            raise Unavailable(f"MindSpore cannot load {path}: install to a path without a colon")
        try:
            self.library = ctypes.CDLL(str(path))
        except OSError as error:
            raise Unavailable(f"{error}. Reinstall the package to rebuild it") from None
        super().__init__(name)
        self.path = path

    def _launches(self, kernel_name: str) -> int:
        counter = self.library[f"{kernel_name}Launches"]
        counter.restype = ctypes.c_int64
        return int(counter())


class AotBackend(LibraryBackend):
    """Launches through `ops.Custom`."""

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
