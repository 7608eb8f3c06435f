"""Runs the catalog's samples on entry points, and compares what they give with their meaning.

A `Device` says how to reach the entry points. So the same probe serves the check on first use, a
GPU without MindSpore, and the sanitizers. Like the catalog, this file needs only NumPy.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from mindspore_fused._catalog._sample import Sample, Spec
from mindspore_fused._catalog._signature import Signature, Slot
from mindspore_fused._entry_points import EntryPoints

TOLERANCE = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}  # Of the largest value.


class Device(Protocol):
    def put(self, values: np.ndarray, dtype: str) -> Any: ...
    def get(self, tensor: Any) -> np.ndarray: ...
    def run(
        self, kernel: Signature, inputs: Sequence[Any], outputs: Sequence[Spec]
    ) -> Sequence[Any]:
        """An input is a tensor, a number or None."""


class Mismatch(Exception):
    pass


def relative_error(got: np.ndarray, want: np.ndarray, least_scale: float = 1e-9) -> float:
    return float(np.abs(got - want).max(initial=0) / np.abs(want).max(initial=least_scale))


def is_accepted(entry_points: EntryPoints, sample: Sample, dtype: str) -> bool:
    """Whether a library takes the sample's first call. It then owes the others too."""
    first = sample.kernels[0]
    specs = [sample.spec(first, slot, dtype) for slot in first.flat_inputs(sample.length)]
    return entry_points.has(first.name) and not entry_points.refusal(first.name, specs)


def output_specs(sample: Sample, kernel: Signature, dtype: str) -> list[Any]:
    return [sample.spec(kernel, slot, dtype) for slot in kernel.flat_outputs(sample.length)]


class Call(NamedTuple):
    kernel: Signature
    inputs: list[Any]  # In NumPy, as they were before the call.
    results: dict[Slot, np.ndarray]  # Its outputs and updated inputs.

    def expected(self, length: int) -> Iterator[tuple[Slot, np.ndarray]]:
        named: dict[str, Any] = {}
        for (name, argument, _), value in zip(self.kernel.flat_inputs(length), self.inputs):
            if argument.is_list:
                named.setdefault(name, []).append(value)
            else:
                named[name] = value
        meant = self.kernel.meaning(**named)
        for slot in self.results:
            if slot.name in meant:
                want = meant[slot.name]
                yield slot, np.asarray(want[slot.member] if slot.argument.is_list else want)


def calls(device: Device, sample: Sample, dtype: str) -> Iterator[Call]:
    """Runs each of the sample's kernels in turn."""
    rng = np.random.default_rng(0)
    values: dict[tuple[str, int], Any] = {}
    tensors: dict[tuple[str, int], Any] = {}
    for kernel in sample.kernels:
        slots = kernel.flat_inputs(sample.length)
        keys = [(slot.name, slot.member) for slot in slots]
        for slot, key in zip(slots, keys):
            if key not in values:
                spec = sample.spec(kernel, slot, dtype)
                value = values[key] = sample.value(slot, spec, rng)
                is_tensor = spec is not None and isinstance(value, np.ndarray)
                tensors[key] = device.put(value, spec.dtype) if spec and is_tensor else value
        before, inputs = [values[key] for key in keys], [tensors[key] for key in keys]
        outputs = device.run(kernel, inputs, output_specs(sample, kernel, dtype))
        written = [(slot, t) for slot, t in zip(slots, inputs) if slot.argument.is_updated]
        results = {}
        for slot, tensor in [*written, *zip(kernel.flat_outputs(sample.length), outputs)]:
            if slot.argument.role != "workspace":
                key = slot.name, slot.member
                results[slot] = values[key] = device.get(tensor)
                tensors[key] = tensor
        yield Call(kernel, before, results)


def probe(device: Device, sample: Sample, dtype: str) -> None:
    """Raises Mismatch if a kernel differs from its meaning."""
    for call in calls(device, sample, dtype):
        for slot, want in call.expected(sample.length):
            error = relative_error(call.results[slot], want.astype(np.float64), least_scale=0.1)
            if not error <= (
                TOLERANCE[call.kernel.rounds_to or dtype] if want.dtype.kind == "f" else 0
            ):
                name = slot.name + f"[{slot.member}]" * slot.argument.is_list
                raise Mismatch(f"{call.kernel.name} in {dtype}: {name} is off by {error:.1e}")
