"""Calls of a Cell, described by the shapes and dtypes of their arguments."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import mindspore as ms
from mindspore import Tensor, nn

from mindspore_fused.fusion._change import original_class

FREE = -1
ANY_RANK = -2
TIED = -3  # Free, but the same wherever it stands in a call.


class Operand(NamedTuple):
    """A size may be FREE, and a shape may start with ANY_RANK. A compiler describes them alike."""

    shape: tuple[int, ...]
    dtype: str = "float32"

    @property
    def ms_dtype(self) -> Any:
        return dtype_named(self.dtype)

    def admits(self, tensor: Any) -> bool:
        shape, wanted = tuple(tensor.shape), self.shape
        if dtype_name(tensor.dtype) != self.dtype or 0 in shape:
            return False
        if wanted[:1] == (ANY_RANK,):
            return len(wanted) == 1 or (bool(shape) and _is_width(shape[-1], wanted[-1]))
        if len(shape) != len(wanted) or ANY_RANK in shape:
            return False
        leading = all(size in (FREE, TIED, given) for given, size in zip(shape[:-1], wanted))
        return leading and (not shape or _is_width(shape[-1], wanted[-1]))

    def __str__(self) -> str:
        sizes = [
            {FREE: "*", TIED: "*", ANY_RANK: "..."}.get(size, str(size)) for size in self.shape
        ]
        return f"({', '.join(sizes)})"


def _is_width(given: int, wanted: int) -> bool:
    """A width that a graph does not know is checked against the weights when it runs."""
    return wanted in (FREE, TIED, given) or given < 0


# By parameter. An argument that is no Tensor stands as it is, and one at its default is left out.
Call = dict[str, Any]
PLAIN_ARGUMENTS = (int, float, str, type(None))


def dtype_name(dtype: Any) -> str:
    return str(dtype).lower()


def dtype_named(name: str) -> Any:
    return ms.bool_ if name == "bool" else getattr(ms, name)


def parameters_of(cell: nn.Cell) -> dict[str, Any] | None:
    """Those of its `construct`, with their defaults. None unless each goes by name or position."""
    listed = list(inspect.signature(original_class(cell).construct).parameters.values())[1:]
    if any(parameter.kind != parameter.POSITIONAL_OR_KEYWORD for parameter in listed):
        return None
    return {parameter.name: parameter.default for parameter in listed}


def is_default(value: Any, default: Any) -> bool:
    is_plain = isinstance(value, (int, float, str))
    return value is default or (is_plain and type(value) is type(default) and value == default)


def described(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> Call:
    return {
        name: Operand(value.shape, dtype_name(value.dtype)) if isinstance(value, Tensor) else value
        for name, value in given.items()
        if not is_default(value, defaults.get(name, inspect.Parameter.empty))
    }


def placeholders(call: Call, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument, in order, for the compiler."""
    return {name: _placeholder(call.get(name, default)) for name, default in defaults.items()}


def _placeholder(value: Any) -> Any:
    if not isinstance(value, Operand):
        return value
    if ANY_RANK in value.shape:
        return Tensor(shape=None, dtype=value.ms_dtype)
    if min(value.shape, default=0) < 0:
        return Tensor(shape=[None if n < 0 else n for n in value.shape], dtype=value.ms_dtype)
    return Tensor(
        shape=value.shape, dtype=value.ms_dtype, init=ms.common.initializer.Zero()
    )  # It is never filled.
