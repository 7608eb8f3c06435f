"""Sample calls of entry points: sizes and settings, from which a signature gives the tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Callable, NamedTuple

import numpy as np

from mindspore_fused._catalog._signature import ANY_FLOAT, ANY_INDEX, Shape, Signature, Slot

FLOATS = ("float32", "float16", "bfloat16")


class Spec(NamedTuple):
    """Of one argument. A workspace has no shape."""

    shape: Any
    dtype: str


def exact_in_16_bits(values: np.ndarray) -> np.ndarray:
    """Multiples of 1/32 below 8 are."""
    return np.round(values * 32) / np.float32(32)


class Sample:
    """Runs `kernels` in turn. They share the arguments that have the same name.

    `given` holds the size of each named axis, `shapes` for the lists, the value of each setting,
    and None for what is absent. A setting may be a function of the sample. `dtypes` overrides the
    call's dtype for an argument, and `edits` maps its random values to others. A list takes the
    items of a tuple in turn.
    """

    def __init__(
        self,
        *kernels: Signature,
        dtypes: Mapping[str, str | tuple[str, ...]] | None = None,
        edits: Mapping[str, Callable[[np.ndarray], np.ndarray]] | None = None,
        **given: Any,
    ) -> None:
        self.kernels, self.dtypes, self.edits, self.given = (
            kernels,
            dtypes or {},
            edits or {},
            given,
        )
        self.length = len(given.get("shapes", ()))

    def but(self, *kernels: Signature, **changes: Any) -> Sample:
        before = {"dtypes": self.dtypes, "edits": self.edits, **self.given}
        return Sample(*(kernels or self.kernels), **{**before, **changes})

    def with_width(self, width: int) -> Sample:
        """With that size along the last axis of the first input."""
        first_input = next(iter(self.kernels[0].inputs.values()))
        changes: dict[str, Any] = {first_input.dims.split()[-1]: width}
        return self.but(**changes)

    def __repr__(self) -> str:
        given = ", ".join(f"{k}={v}" for k, v in self.given.items() if not callable(v))
        return f"{self.kernels[0].name}({given:.200})"

    def spec(self, kernel: Signature, slot: Slot, dtype: str) -> Spec | None:
        """In a call on `dtype`. None if the argument is absent."""
        name, argument, member = slot
        if argument.is_optional and self.given.get(name, ...) is None:
            return None
        if argument.like:
            model = Slot(argument.like, kernel.inputs[argument.like], member)
            spec = self.spec(kernel, model, dtype)
            return Spec(self._shape(argument.dims), spec.dtype) if spec and argument.dims else spec
        if argument.role == "workspace":
            return Spec(None, argument.dtype)
        if argument.role == "setting":
            return Spec(np.shape(self._setting(name)), argument.dtype)
        shape = self.given["shapes"][member] if argument.is_list else self._shape(argument.dims)
        usual = {ANY_FLOAT: dtype, ANY_INDEX: "int32"}.get(argument.dtype)
        own = self.dtypes.get(name, usual) if usual else argument.dtype
        return Spec(shape, own if isinstance(own, str) else own[member % len(own)] or dtype)

    def _shape(self, dims: str) -> Shape:
        sizes = {**self.given, "tensors": self.length}
        shape: list[int] = []
        for dim in dims.split():
            shape += (
                sizes[dim[1:]] if dim[0] == "*" else [int(dim) if dim.isdigit() else sizes[dim]]
            )
        return tuple(shape)

    def _setting(self, name: str) -> Any:
        value = self.given[name]
        if isinstance(value, tuple):
            return np.resize(np.array(value, np.float64), self.length)
        return value(self) if callable(value) else value

    def value(self, slot: Slot, spec: Spec | None, rng: np.random.Generator) -> Any:
        """An input: None, a number, or an array whose values every float dtype holds exactly."""
        if spec is None:
            return None
        if slot.argument.role == "setting":
            return self._setting(slot.name)
        if spec.dtype in FLOATS:
            values = np.asarray(exact_in_16_bits(rng.normal(size=spec.shape)))
        elif spec.dtype == "bool":
            values = rng.random(spec.shape) < 0.2
        elif slot.argument.below:
            end = max(self.given[slot.argument.below], 1)
            values = rng.integers(0, end, spec.shape).astype(spec.dtype)
        else:
            most = min(np.iinfo(spec.dtype).max, 2**53)
            values = rng.integers(-most, most, spec.shape).astype(spec.dtype)
        return self.edits[slot.name](values) if slot.name in self.edits else values


@dataclass(frozen=True)
class Samples:
    # Small ones, which together reach every variant: each optional input is there and absent, and
    # each setting changes a result. They are an accelerator's check on first use.
    variants: Sequence[Sample]
    # Empty, ragged and past each limit of a tile, for the sanitizers.
    edges: Sequence[Sample]
    # Enough work for many threads or blocks at once.
    large: Sequence[Sample]
    # In float16, with a first axis that takes offsets past 32 bits.
    huge: Sequence[Sample]


SMALL_LIST = [(5,), (9001,), (3, 7)]


def list_samples(*variants: Sample) -> Samples:
    """For an op on lists. The first variant is also run on other lists."""

    def of_sizes(*sizes: int) -> Sample:
        return variants[0].but(shapes=[(size,) for size in sizes])

    edges = [of_sizes(0, 1, 7, 8192, 0, 8195, 70001), of_sizes(*range(200))]
    large = [of_sizes(3_000_001, 5, 1 << 20, 70000)]
    return Samples(variants, edges, large, [of_sizes(2**31 + 24).but(dtypes={})])


SMALL_MATRIX: dict[str, Any] = {"rows": (5,), "cols": 776}
_EDGES = [(0, 8), (1, 1), (3, 7), (9, 320), (2, 8192), (2, 8193), (2, 16392), (300, 24)]


def _with_float32_parameters(sample: Sample) -> list[Sample]:
    """A weight or a bias may be float32 beside a 16-bit input. Empty if the sample has none."""
    _, *others = sample.kernels[0].inputs.items()
    names = [name for name, argument in others if argument.dtype == ANY_FLOAT and not argument.like]
    dtypes = {name: "float32" for name in names if sample.given.get(name, ...) is not None}
    return [sample.but(dtypes=dtypes)] if dtypes else []


def row_samples(*given: Sample) -> Samples:
    """For an op whose input is "*rows cols". The first variant is also the huge one."""
    variants = [*given, *[mixed for v in given for mixed in _with_float32_parameters(v)][:1]]

    def of_shapes(*shapes: Shape) -> list[Sample]:
        return [v.but(rows=(rows,), cols=cols) for v in variants for rows, cols in shapes]

    # The last row falls to the last block of a GPU kernel, which is all that an emulator runs.
    huge = variants[0].but(rows=(2**22 + 2048,), cols=1024)
    return Samples(variants, of_shapes(*_EDGES), of_shapes((4100, 264)), [huge])
