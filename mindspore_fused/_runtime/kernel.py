"""What an op tells the runtime about a kernel, and what a backend offers in return."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Callable

if TYPE_CHECKING:
    from mindspore_fused._runtime.first_use import FirstUse

Op = Callable[..., Any]
Bind = Callable[["Kernel"], Op]


@dataclass(frozen=True, eq=False)
class Kernel:
    """One native entry point. Its arguments are listed at the top of its header in csrc/core."""

    name: str
    # From the dtypes of the inputs: one dtype, or a tuple if `multi_output`.
    out_dtypes: Callable[..., Any]
    multi_output: bool = False
    # Makes the bprop, given a way to get other kernels of the same backend.
    gradient: Callable[[Bind], Callable[..., Any]] | None = None
    # For each input, whether the kernel writes to it. Empty if it writes to none.
    writes: tuple[bool, ...] = ()
    # Lets an eager call on CPU bypass MindSpore: makes the outputs from the inputs, with None for
    # those that are unused there.
    host_outputs: Callable[..., tuple[Any, ...]] | None = None


class Backend(ABC):
    """The kernels of one device."""

    first_use: FirstUse | None = None  # For kernels that no test has run on their hardware.

    def __init__(self, name: str) -> None:
        self.name = name
        self._ops: dict[Kernel, Op] = {}

    @abstractmethod
    def _make_op(self, kernel: Kernel) -> Op: ...

    def bind(self, kernel: Kernel) -> Op:
        """The MindSpore op that runs `kernel`."""
        if kernel not in self._ops:
            self._ops[kernel] = self._make_op(kernel)
        return self._ops[kernel]

    def bound_names(self) -> set[str]:
        return {kernel.name for kernel in self._ops}

    @abstractmethod
    def _launches(self, kernel_name: str) -> int: ...

    def launches(self, kernel_name: str) -> int:
        """How often a kernel has run in this process, apart from its check on first use."""
        probes = self.first_use.launches(kernel_name) if self.first_use else 0
        return self._launches(kernel_name) - probes

    def bind_eager(self, kernel: Kernel) -> Op:
        """The same for a call outside any graph."""
        return self.bind(kernel)

    def refusal(self, kernel: Kernel, tensors: Sequence[Any]) -> str | None:
        """Why this backend cannot run `kernel` on these tensors, if it cannot."""
        return None


class Unavailable(Exception):
    """A device has no usable kernels. The message gives the cause and the cure."""
