"""The CPU backends: one library per instruction set."""

from __future__ import annotations

import ctypes
import importlib
from functools import cache, partial
from types import ModuleType
from typing import Any

import mindspore as ms

from mindspore_fused._runtime import settings
from mindspore_fused._runtime.aot import PACKAGE, AotBackend
from mindspore_fused._runtime.kernel import Kernel, Op, Unavailable
from mindspore_fused._runtime.staging import is_differentiating, is_tracing

_DTYPE_NAMES = {ms.bool_: "bool"} | {
    getattr(ms, name): name
    for name in ["float32", "float16", "bfloat16"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
}
_ERRORS = {1: ValueError, 2: MemoryError}  # By Status, in csrc/bindings/aot.h.


@cache
def _host() -> ModuleType:
    try:
        return importlib.import_module("mindspore_fused._host")
    except ModuleNotFoundError:
        is_checkout = (PACKAGE.parent / "CMakeLists.txt").exists()
        raise Unavailable(
            "this checkout is unbuilt. Run `make build` or `pip install -e .` in it"
            if is_checkout
            else "the package was installed without a C++ compiler. Install one, then reinstall"
        ) from None
    except ImportError as error:
        raise Unavailable(f"{error}. Reinstall the package to rebuild it") from None


def instruction_sets() -> list[str]:
    """Those that this CPU can run, best first."""
    return list(_host().instruction_sets())


class CpuBackend(AotBackend):
    def __init__(self, isa: str) -> None:
        super().__init__(f"cpu-{isa}", PACKAGE / f"libmsf_{isa}.so")
        self.library.LastError.restype = ctypes.c_char_p
        self.library.SetThreadCount(settings.thread_count())

    def multiply_adds(self) -> int:
        self.library.MultiplyAdds.restype = ctypes.c_int64
        return int(self.library.MultiplyAdds(ctypes.c_int64(10**6)))

    def bind_eager(self, kernel: Kernel) -> Op:
        # Autograd and tracing see only what goes through MindSpore.
        is_recorded = is_tracing() or (kernel.gradient is not None and is_differentiating())
        if kernel.host_outputs is None or is_recorded:
            return self.bind(kernel)
        return partial(self._call_directly, kernel)

    def _call_directly(self, kernel: Kernel, *inputs: Any) -> Any:
        """Spares a multi-tensor op MindSpore's cost of 10 microseconds an input."""
        assert kernel.host_outputs is not None
        op = self.bind(kernel)
        outputs = kernel.host_outputs(*inputs)
        entry = ctypes.cast(getattr(self.library, kernel.name), ctypes.c_void_p).value
        status = _host().launch(entry, inputs + outputs, _DTYPE_NAMES)
        if status is None:  # Nothing ran: a tensor is strided, or has no memory yet.
            return op(*inputs)
        if status != 0:
            raise _ERRORS.get(status, RuntimeError)(self.library.LastError().decode())
        return outputs


def load() -> CpuBackend:
    return CpuBackend(settings.one_of("MINDSPORE_FUSED_ISA", instruction_sets()))
