"""The CPU backends: one library per instruction set."""

from __future__ import annotations

import ctypes

from mindspore_fused._runtime import settings
from mindspore_fused._runtime.aot import AotBackend
from mindspore_fused._runtime.autograd import is_tracing
from mindspore_fused._runtime.cpu_quota import cpu_quota
from mindspore_fused._runtime.direct import DirectCall
from mindspore_fused._runtime.kernel import Kernel, Op
from mindspore_fused._runtime.libraries import PACKAGE, host


def instruction_sets() -> list[str]:
    """Those that this CPU can run, best first."""
    return list(host().instruction_sets())


class CpuBackend(AotBackend):
    def __init__(self, isa: str) -> None:
        super().__init__(f"cpu-{isa}", PACKAGE / f"libmsf_{isa}.so")
        self.library.SetThreadCount(settings.thread_count())
        self.library.SetCpuQuota(cpu_quota())
        self._direct_calls: dict[Kernel, DirectCall] = {}

    def multiply_adds(self) -> int:
        self.library.MultiplyAdds.restype = ctypes.c_int64
        return int(self.library.MultiplyAdds(ctypes.c_int64(10**6)))

    def narrow_products(self) -> str:
        if self.library.HasBFloat16Products():
            return "bfloat16 products run on AVX512-BF16"
        return (
            "these kernels have no faster bfloat16 product on this processor, so they round the "
            "factors and multiply in float32, at about float32's speed"
        )

    def bind_eager(self, kernel: Kernel) -> Op:
        if is_tracing():  # A trace sees only what goes through MindSpore.
            return super().bind_eager(kernel)
        if kernel not in self._direct_calls:
            queued = super().bind_eager(kernel)
            self._direct_calls[kernel] = DirectCall(
                kernel, self.entry_points, queued, self.bind_eager
            )
        return self._direct_calls[kernel]


def load() -> CpuBackend:
    return CpuBackend(settings.one_of("MINDSPORE_FUSED_ISA", instruction_sets()))
