"""What an op tells the runtime about a kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, Callable

import numpy as np
from mindspore import Tensor

from mindspore_fused._catalog._signature import Argument, Signature, Slot
from mindspore_fused._runtime.dtypes import BY_NAME
from mindspore_fused._runtime.fixed_arity import with_fixed_arity

Op = Callable[..., Any]
Bind = Callable[["Kernel"], Op]


@dataclass(frozen=True)
class Vendor:
    """A fused op that comes with a device, and that ours has not been timed ahead of there."""

    name: str
    run: Op  # Like a fallback, it takes the arguments of the kernel.
    fits: Callable[..., bool] = lambda *_: True  # It gets the tensors that `choose` got.


@dataclass(frozen=True, eq=False)
class Kernel:
    """An entry point, as a MindSpore op."""

    signature: Signature
    # Makes the bprop, given a way to get other kernels of the same backend. A direct call does not
    # keep an argument alive for it whose name starts with an underscore.
    gradient: Callable[[Bind], Op] | None = None
    # What "auto" takes instead, by device: "CPU", "GPU" or "Ascend". The first that fits.
    vendors: Mapping[str, Sequence[Vendor]] = field(default_factory=dict)
    # What a device runs, under "native" too, for which we write no such kernel.
    stand_in: Vendor | None = None
    length: int = 0  # Of its lists.

    @property
    def name(self) -> str:
        return self.signature.name

    def for_lists_of(self, length: int) -> Kernel:
        """A MindSpore op keeps the number of inputs and outputs that it first had."""
        return _with_length(self, length)

    def bprop(self, bind: Bind) -> Op | None:
        """It takes the inputs, the outputs and their gradients."""
        if self.gradient is None:
            return None
        if not self.signature.has_lists:
            return self.gradient(bind)
        inputs = self.signature.flat_inputs(self.length)
        return with_fixed_arity(self.gradient(bind), len(inputs) + 2)

    @cached_property
    def writes(self) -> tuple[bool, ...]:
        """For each input, whether the kernel writes to it. Empty if it writes to none."""
        slots = self.signature.flat_inputs(self.length) if self.signature.is_update else ()
        return tuple(slot.argument.is_updated for slot in slots)

    @cached_property
    def list_slots(self) -> dict[int, Slot]:
        """The tensors of its lists, by their places among the inputs."""
        slots = self.signature.flat_inputs(self.length)
        return {place: slot for place, slot in enumerate(slots) if slot.argument.is_list}

    @cached_property
    def output_models(self) -> list[int | Argument]:
        return self.signature.output_models(self.length)

    def out_dtypes(self, of_inputs: Sequence[Any]) -> list[Any]:
        return [
            of_inputs[m] if isinstance(m, int) else BY_NAME[m.dtype] for m in self.output_models
        ]


@cache
def _with_length(kernel: Kernel, length: int) -> Kernel:
    return replace(kernel, length=length)


@cache
def count_of(length: int) -> Tensor:
    """The value for a signature's `Count`."""
    return Tensor(np.zeros(length, np.int8))
