"""The arguments of an entry point. Its problem in csrc/core reads the same names in this order.

`dims` names a tensor's axes, as in "*rows cols": a sample gives each name its size, and a starred
one a whole shape. The tensors of a call's lists are equally many, and pair up by shape.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Callable, Literal, NamedTuple

Shape = tuple[int, ...]

ANY_FLOAT, ANY_INDEX = "float", "index"


@dataclass(frozen=True)
class Argument:
    role: Literal["tensor", "setting", "count", "workspace"]
    dtype: str
    dims: str = ""
    like: str = ""  # The input whose shape and dtype it has.
    is_optional: bool = False
    is_list: bool = False
    is_updated: bool = False
    variants: tuple[int, ...] = ()
    below: str = ""  # The axis whose size a sample's indices stay under.


def Float(dims: str = "") -> Argument:
    """float32, float16 or bfloat16."""
    return Argument("tensor", ANY_FLOAT, dims)


def Fixed(dtype: str, dims: str = "") -> Argument:
    return Argument("tensor", dtype, dims)


def Float32(dims: str = "") -> Argument:
    return Fixed("float32", dims)


def Index(dims: str, below: str) -> Argument:
    """int32, or int64 where a sample's `dtypes` say so."""
    return Argument("tensor", ANY_INDEX, dims, below=below)


def Like(name: str, dims: str = "") -> Argument:
    """With `dims` it has only that input's dtype."""
    return Argument("tensor", ANY_FLOAT, dims, like=name)


def Maybe(argument: Argument) -> Argument:
    """Or None."""
    return replace(argument, is_optional=True)


def Each(argument: Argument) -> Argument:
    """A list, passed as one argument for each of its tensors."""
    return replace(argument, is_list=True)


def Updated(argument: Argument) -> Argument:
    """Written in place."""
    return replace(argument, is_updated=True)


def Integer(*variants: int) -> Argument:
    """An int that selects what the kernel does. Samples must reach each of `variants`."""
    return Argument("setting", "int64", variants=variants)


Scalar = Argument("setting", "float32")
PerTensor = Argument("setting", "float32", "tensors")  # One value, or one for each of a list.
Count = Argument("count", "int8", "tensors")  # Its length tells InferShape that of the list.
Workspace = Argument("workspace", "float32")  # The library knows its size.


class Slot(NamedTuple):
    """One place in a flat call. `member` counts the tensors of a list, and is otherwise 0."""

    name: str
    argument: Argument
    member: int


def _flat(arguments: Mapping[str, Argument], length: int) -> list[Slot]:
    return [
        Slot(name, argument, member)
        for name, argument in arguments.items()
        for member in range(length if argument.is_list else 1)
    ]


@dataclass(frozen=True, eq=False)
class Signature:
    name: str
    inputs: Mapping[str, Argument]
    outputs: Mapping[str, Argument]
    # In float64, from the inputs by name to the outputs and updated inputs by name. What it leaves
    # out goes unchecked.
    meaning: Callable[..., Mapping[str, Any]]
    # The last axis of the first input selects among kernels, so each size is checked on first use.
    is_specialised_by_width: bool = False
    rounds_to: str = ""  # A dtype to which it rounds values on the way, as its meaning does not.

    @property
    def is_update(self) -> bool:
        return any(argument.is_updated for argument in self.inputs.values())

    @property
    def has_lists(self) -> bool:
        return any(argument.is_list for argument in self.inputs.values())

    @cached_property
    def has_several_outputs(self) -> bool:
        return len(self.flat_outputs(2)) > 1

    def flat_inputs(self, length: int) -> list[Slot]:
        """For a call whose lists hold `length` tensors."""
        return _flat(self.inputs, length)

    def flat_outputs(self, length: int) -> list[Slot]:
        return _flat(self.outputs, length)

    def list_length(self, input_count: int) -> int:
        lists = sum(argument.is_list for argument in self.inputs.values())
        return (input_count - len(self.flat_inputs(0))) // lists if lists else 0

    def output_models(self, length: int) -> list[int | Argument]:
        """For each output of a flat call: the place of the input that it is like, or itself."""
        places = {(name, member): i for i, (name, _, member) in enumerate(self.flat_inputs(length))}
        return [
            places[argument.like, member] if argument.like else argument
            for _, argument, member in self.flat_outputs(length)
        ]
