"""The CPU backends: one library per instruction set."""

from __future__ import annotations

import ctypes
from functools import cache, partial
from typing import Any

import mindspore as ms
import numpy as np

from mindspore_fused._catalog._signature import Argument
from mindspore_fused._runtime import eager_lock, settings
from mindspore_fused._runtime.amp import without_amp
from mindspore_fused._runtime.aot import AotBackend
from mindspore_fused._runtime.autograd import is_differentiating, is_tracing
from mindspore_fused._runtime.dtypes import NAMES
from mindspore_fused._runtime.kernel import Kernel, Op
from mindspore_fused._runtime.libraries import PACKAGE, host

_ERRORS = {1: ValueError, 2: MemoryError}  # By Status, in csrc/core/aot.h.


def instruction_sets() -> list[str]:
    """Those that this CPU can run, best first."""
    return list(host().instruction_sets())


class CpuBackend(AotBackend):
    def __init__(self, isa: str) -> None:
        super().__init__(f"cpu-{isa}", PACKAGE / f"libmsf_{isa}.so")
        self.library.SetThreadCount(settings.thread_count())

    def multiply_adds(self) -> int:
        self.library.MultiplyAdds.restype = ctypes.c_int64
        return int(self.library.MultiplyAdds(ctypes.c_int64(10**6)))

    def bind_eager(self, kernel: Kernel) -> Op:
        # Autograd and tracing see only what goes through MindSpore.
        is_recorded = is_tracing() or (kernel.gradient is not None and is_differentiating())
        if is_recorded or not _is_called_directly(kernel):
            return super().bind_eager(kernel)
        return partial(self._call_directly, kernel)

    def _call_directly(self, kernel: Kernel, *inputs: Any) -> Any:
        """Spares a multi-tensor op MindSpore's cost of 10 microseconds an input."""
        outputs = without_amp(_host_outputs, kernel, inputs)
        entry = ctypes.cast(getattr(self.library, kernel.name), ctypes.c_void_p).value
        with eager_lock.lock:
            status = host().launch(entry, inputs + outputs, NAMES)
            if status is None and kernel.writes:  # MindSpore would write to a copy of any view.
                packed = without_amp(_with_contiguous_sources, kernel, inputs)
                status = host().launch(entry, packed + outputs, NAMES)
        if status is None:  # Nothing ran: a tensor is strided, or has no memory yet.
            return self._call_through_mindspore(kernel, *inputs)
        if status != 0:
            raise _ERRORS.get(status, RuntimeError)(self.entry_points.last_error())
        return outputs if len(outputs) > 1 else outputs[0]


@cache
def _is_called_directly(kernel: Kernel) -> bool:
    """An op on lists is, if the shapes of its outputs need no InferShape."""
    outputs = kernel.signature.outputs.values()
    return kernel.signature.has_lists and not any(output.dims for output in outputs)


def _with_contiguous_sources(kernel: Kernel, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        given.contiguous() if isinstance(given, ms.Tensor) and not is_written else given
        for given, is_written in zip(inputs, kernel.writes)
    )


def _host_outputs(kernel: Kernel, inputs: tuple[Any, ...]) -> tuple[ms.Tensor | None, ...]:
    return tuple([_host_output(model, inputs) for model in kernel.output_models])


def _host_output(model: int | Argument, inputs: tuple[Any, ...]) -> ms.Tensor | None:
    if isinstance(model, int):
        return ms.mint.empty_like(inputs[model], device="CPU")  # MindSpore 2.7 would pick Ascend.
    if model.role == "workspace":
        return None  # On CPU an op on lists keeps its scratch on the heap.
    return ms.Tensor.from_numpy(np.empty((), model.dtype))  # That does not wait for the queue.


def load() -> CpuBackend:
    return CpuBackend(settings.one_of("MINDSPORE_FUSED_ISA", instruction_sets()))
