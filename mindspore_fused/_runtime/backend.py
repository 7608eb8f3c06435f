"""The kernels of one device: which calls they take, and the MindSpore ops that run them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

from mindspore_fused._catalog._sample import Spec
from mindspore_fused._catalog._signature import Signature
from mindspore_fused._entry_points import EntryPoints
from mindspore_fused._runtime.amp import without_amp
from mindspore_fused._runtime.dtypes import NAMES
from mindspore_fused._runtime.first_use import FirstUse
from mindspore_fused._runtime.kernel import Kernel, Op
from mindspore_fused._runtime.libraries import open_kernels
from mindspore_fused._runtime.probe_device import ProbeDevice
from mindspore_fused._runtime.staging import distinct_dtypes
from mindspore_fused._runtime.targets import require_writable

ROUNDING_ALONE = "compute_dtype rounds the factors first, which costs time here and saves none"


class Backend(ABC):
    """It has the kernels that its library exports, and the library says which calls they refuse."""

    is_checked_on_first_use = False  # For kernels that no test has run on their hardware.

    def __init__(self, name: str, path: Path) -> None:
        self.name, self.path, self.library = name, path, open_kernels(path)
        self.entry_points = EntryPoints(self.library)
        self.has = cache(self.entry_points.has)
        self._library_refusal = lru_cache(256)(self.entry_points.refusal)
        self._ops: dict[Kernel, Op] = {}
        self.probe_device = ProbeDevice(self.bind, self.has)
        self.first_use = (
            FirstUse(name, self.probe_device, self.entry_points)
            if self.is_checked_on_first_use
            else None
        )

    @abstractmethod
    def _make_op(self, kernel: Kernel) -> Op: ...

    def bind(self, kernel: Kernel) -> Op:
        """The MindSpore op that runs `kernel`."""
        if kernel not in self._ops:
            self._ops[kernel] = self._make_op(kernel)
        return self._ops[kernel]

    def bind_eager(self, kernel: Kernel) -> Op:
        """The same for a call outside any graph."""
        return partial(self._call_through_mindspore, kernel)

    def _call_through_mindspore(self, kernel: Kernel, *inputs: Any) -> Any:
        if kernel.writes:
            require_writable(kernel, [inputs[place] for place in kernel.list_slots])
        return without_amp(self.bind(kernel), *inputs)

    def bind_compiled(self, kernel: Kernel, tensors: Sequence[Any]) -> Op:
        """The same for a graph's call on these tensors."""
        return self.bind(kernel)

    def narrow_products(self) -> str:
        """What `compute_dtype=bfloat16` does here."""
        return ROUNDING_ALONE

    def why_no_graphs(self) -> str | None:
        """A backend may keep out of compiled code until that has passed a check."""
        return None

    def trying_graphs(self) -> AbstractContextManager[None]:
        """Lets that check run."""
        return nullcontext()

    def record_graphs(self, have_passed: bool) -> None:  # noqa: B027 (most keep no record)
        """Keeps the result of that check for later processes."""

    def launches(self, kernel_name: str) -> int:
        """How often a kernel has run in this process, apart from probes."""
        return self.entry_points.launches(kernel_name) - self.probe_device.launches[kernel_name]

    def refusal(self, kernel: Signature, tensors: Sequence[Any]) -> str | None:
        """Why this backend cannot run `kernel` on these tensors, if it cannot."""
        if not self.has(kernel.name):
            return f"{self.name} has no {kernel.name} kernel"
        dtypes = {NAMES[dtype] for dtype in distinct_dtypes(tensors)}
        if "float64" in dtypes:
            return "the kernels compute in float32, and an argument is float64"
        if self.has(f"{kernel.name}Refusal"):
            specs = [None if t is None else Spec(tuple(t.shape), NAMES[t.dtype]) for t in tensors]
            if reason := self._library_refusal(kernel.name, tuple(specs)):
                return reason
        return self.first_use.fault(kernel, dtypes, tensors) if self.first_use else None
