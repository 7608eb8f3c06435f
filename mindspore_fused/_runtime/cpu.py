"""The CPU backends: one library per instruction set."""

from __future__ import annotations

import ctypes
from functools import partial
from typing import Any

import mindspore as ms

from mindspore_fused._runtime import settings
from mindspore_fused._runtime.aot import AotBackend
from mindspore_fused._runtime.kernel import Kernel, Op
from mindspore_fused._runtime.libraries import PACKAGE, host
from mindspore_fused._runtime.staging import is_differentiating, is_tracing

_DTYPE_NAMES = {ms.bool_: "bool"} | {
    getattr(ms, name): name
    for name in ["float32", "float16", "bfloat16"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
}
_ERRORS = {1: ValueError, 2: MemoryError}  # By Status, in csrc/bindings/aot.h.


def empty_on_host(like: ms.Tensor) -> ms.Tensor:
    return ms.mint.empty_like(like, device="CPU")  # MindSpore 2.7 would pick Ascend.


def instruction_sets() -> list[str]:
    """Those that this CPU can run, best first."""
    return list(host().instruction_sets())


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
        status = host().launch(entry, inputs + outputs, _DTYPE_NAMES)
        if status is None:  # Nothing ran: a tensor is strided, or has no memory yet.
            return op(*inputs)
        if status != 0:
            raise _ERRORS.get(status, RuntimeError)(self.library.LastError().decode())
        return outputs


def load() -> CpuBackend:
    return CpuBackend(settings.one_of("MINDSPORE_FUSED_ISA", instruction_sets()))
