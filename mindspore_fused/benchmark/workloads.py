"""One call of an op in the catalog: its inputs, right results, and bytes or FLOPs. NumPy only."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mindspore_fused._catalog import OPS
from mindspore_fused._catalog._op import Op, Size, Work
from mindspore_fused._catalog._sample import FLOATS, Sample, exact_in_16_bits
from mindspore_fused._catalog._signature import ANY_FLOAT, Shape, Signature
from mindspore_fused._probes import TOLERANCE, output_specs
from mindspore_fused.benchmark import agreement


@dataclass(frozen=True)
class Workload:
    op: str
    shape: Size
    dtype: str = "float32"
    backward: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    key_heads: int | None = None  # For attention whose query heads share them.

    def __post_init__(self) -> None:
        if self.op not in OPS:
            raise ValueError(f"the catalog has no op named {self.op}")
        if isinstance(self.shape, str):
            return
        cases, refusal = self.declared.cases, f"{self.op} cannot take the shape {self._size}"
        if self.key_heads and self.op != "attention":
            raise ValueError(f"{refusal}: only attention has key heads")
        is_ragged = self.shape and self.shape[-1] % cases.width_multiple
        if len(self.shape) not in cases.ranks or 0 in self.shape or is_ragged:
            raise ValueError(f"{refusal}: it needs {cases.axes}")
        if self.key_heads and self.shape[1] % self.key_heads:
            raise ValueError(f"{refusal}: its key heads must divide its heads")

    @property
    def _size(self) -> str:
        if isinstance(self.shape, str):
            return self.shape
        axes = list(map(str, self.shape))
        if self.key_heads:
            axes[1] += f"/{self.key_heads}"
        return "x".join(axes) or "resnet50"

    @property
    def name(self) -> str:
        options = [_described(*option) for option in self.options.items()]
        dtype = [self.dtype] * (self.dtype != "float32")
        backward = ["+backward"] * self.backward
        return " ".join([self.op, self._size, *options, *dtype, *backward])

    @property
    def all_options(self) -> dict[str, Any]:
        """The op's keyword arguments, and what the shape leaves unsaid."""
        return self.options | ({"key_heads": self.key_heads} if self.key_heads else {})

    @property
    def precision(self) -> str:
        """The coarsest dtype that it rounds to."""
        return str(self.options.get("compute_dtype", self.dtype))

    @property
    def declared(self) -> Op:
        return OPS[self.op]

    @property
    def sample(self) -> Sample:
        return self.declared.sample(self.shape, **self.all_options)

    @property
    def forward(self) -> Signature:
        return self.sample.kernels[0]

    @property
    def kernels(self) -> tuple[Signature, ...]:
        """Those that one call launches."""
        return self.sample.kernels[: None if self.backward else 1]

    def shapes(self) -> dict[str, list[Shape]]:
        """Of the op's tensors, by name: one shape, or those of a list."""
        sample, forward = self.sample, self.forward
        found: dict[str, list[Shape]] = {}
        for slot in forward.flat_inputs(sample.length):
            if slot.argument.dtype == ANY_FLOAT and (
                spec := sample.spec(forward, slot, self.dtype)
            ):
                found.setdefault(slot.name, []).append(spec.shape)
        return found

    def inputs(self, seed: int) -> list[Any]:
        """The op's tensors, with values that its dtype holds, then the gradient of its output."""
        rng = np.random.default_rng(seed)

        def normal(shape: Shape) -> np.ndarray:
            values = rng.standard_normal(shape, np.float32)
            return values if self.precision == "float32" else exact_in_16_bits(values)

        tensors = [
            list(map(normal, shapes)) if self.forward.inputs[name].is_list else normal(*shapes)
            for name, shapes in self.shapes().items()
        ]
        if self.backward:
            shape = output_specs(self.sample, self.forward, self.dtype)[0].shape
            is_0d = next(iter(self.forward.outputs.values())).dims == "1"  # The op drops that axis.
            tensors.append(normal(() if is_0d else shape))
        return tensors

    def expected(self, inputs: list[Any], calls: int) -> list[np.ndarray]:
        """The result and any gradients. For an update, its first list after `calls` calls."""
        tensors = _in_float64(inputs[: len(inputs) - self.backward])
        meaning = self.declared.meaning
        if self.forward.is_update:
            for _ in range(calls):
                tensors = meaning(*tensors, **self.options)
            return list(tensors[0])
        result = meaning(*tensors, **self.options)
        if len(self.sample.kernels) == 1:
            return result if isinstance(result, list) else [result]
        out, backward = result
        return (
            [out, *(g for g in backward(inputs[-1]) if g is not None)] if self.backward else [out]
        )

    def work(self) -> Work:
        """The least that one call must move or compute."""
        shapes, item_size = next(iter(self.shapes().values())), 4 if self.dtype == "float32" else 2
        given = {"size": self.shape, **self.all_options}
        return self.declared.work(shapes, item_size, self.backward, **given)

    def fault(self, got: list[np.ndarray], expected: list[np.ndarray]) -> str | None:
        """How the results differ from the right ones, if they do."""
        if [g.shape for g in got] != [e.shape for e in expected]:
            return "wrong shapes"
        cut = 1 if self.backward else len(got)  # The gradients are of another kind.
        kinds = [agreement.errors(got[part], expected[part]) for part in np.s_[:cut, cut:]]
        error = max(kinds[0] + kinds[1])
        return None if error <= TOLERANCE[self.precision] else agreement.described(error)


def _described(option: str, value: Any) -> str:
    if value is True:
        return option
    if option == "compute_dtype":
        return f"{value}-products"
    if option == "causal":
        return f"causal={value}"
    return value if isinstance(value, str) else f"{option}={value}"


def _in_float64(values: Any) -> Any:
    return list(map(_in_float64, values)) if isinstance(values, list) else values.astype(np.float64)


def in_full(workload: Workload) -> Workload:
    """With gradients, if its op has a backward kernel."""
    return replace(workload, backward=len(workload.sample.kernels) > 1)


def with_backward(forward: Iterable[Workload]) -> list[Workload]:
    """Each workload, then itself in full if that is more."""
    return [each for w in forward for each in ([w] if in_full(w) == w else [w, in_full(w)])]


def declared(cases: str) -> list[Workload]:
    """Every op's workloads under one field of its `Cases`."""
    return [
        Workload(op.name, shape, options=dict(options))
        for op in OPS.values()
        for shape, options in getattr(op.cases, cases)
    ]


STANDARD = with_backward(declared("standard"))
QUICK = list(map(in_full, declared("quick")))
CHECKS = [replace(in_full(w), dtype=dtype) for dtype in FLOATS for w in declared("checks")]
