"""Lets one Python function serve both eager calls and MindSpore's graph compiler."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Callable, TypeVar, cast

from mindspore import jit_class, ops

from mindspore_fused._runtime.private_apis import (
    NumberType,
    RefType,
    TensorType,
    dtype_of,
    primexpr,
    shape_of,
)

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class TensorSpec:
    """What the compiler knows of a tensor. A dimension of -1 is unknown, and (-2,) the rank."""

    shape: tuple[int, ...]
    dtype: Any
    is_parameter: bool


class RunTimeValue:
    """Stands for a number that compiled code learns only when it runs."""


class _Compiler(threading.local):
    is_running = False


_compiler = _Compiler()


@contextmanager
def compiling(is_running: bool) -> Iterator[None]:
    """With False, staged code can make eager calls while a graph is compiled."""
    was_running, _compiler.is_running = _compiler.is_running, is_running
    try:
        yield
    finally:
        _compiler.is_running = was_running


def _describe(shape: Any, dtype: Any, value: Any) -> Any:
    if isinstance(dtype, (tuple, list)):
        values = [None] * len(dtype) if value is None else value
        return tuple(map(_describe, shape, dtype, values))
    if isinstance(dtype, TensorType):
        return TensorSpec(tuple(shape), dtype.element_type(), isinstance(dtype, RefType))
    return RunTimeValue() if value is None and isinstance(dtype, NumberType) else value


class _Staged(ops.PrimitiveWithInfer):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function.__name__)
        self.function = function
        self.set_const_prim(True)
        self.add_prim_attr("forbid_reuse_result", True)  # The backend choice may have changed.

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)

    def __infer__(self, *abstracts: dict[str, Any]) -> dict[str, Any]:
        args = [_describe(a["shape"], a["dtype"], a["value"]) for a in abstracts]
        with compiling(True):
            return {"dtype": None, "shape": None, "value": self.function(*args)}


def staged(function: Function) -> Function:
    """Runs `function` as plain Python: at each eager call, or once while a graph is compiled.

    There it gets a TensorSpec for each tensor, and its result becomes a constant of the graph.
    The compiler never parses it, so it may loop over thousands of tensors. Call it by position.
    """
    return cast(Function, _Staged(function))


@jit_class
class _Symbols:
    """Ops that staged code has chosen, where the compiler can look them up."""


symbols = _Symbols()


def symbol_for(op: Callable[..., Any]) -> str:
    """A name for `op` among `symbols`.

    A graph could take the op itself as a constant, but would then miss its side effects and drop
    an in-place update that sits two calls deep.
    """
    name = f"op_{id(op)}"
    setattr(symbols, name, op)
    return name


def shape_check(function: Function) -> Function:
    """Runs a check of static shapes at compile time, and of dynamic ones in the graph.

    It must return True: a graph makes a None by calling back into Python.
    """
    return cast(Function, primexpr(function))


@staged
def is_eager() -> bool:
    return not _compiler.is_running


def distinct_dtypes(tensors: Sequence[Any]) -> list[Any]:
    """Of Tensors or TensorSpecs, for staged code. It leaves out None."""
    present = [tensor for tensor in tensors if tensor is not None]
    dtypes = [t.dtype for t in present] if _compiler.is_running else list(map(dtype_of, present))
    # Hashing a dtype is slow, and a long list holds few distinct ones.
    return list(dict(zip(map(id, dtypes), dtypes)).values())


def shapes_of(tensors: Sequence[Any]) -> list[tuple[int, ...]]:
    """Likewise."""
    return [t.shape for t in tensors] if _compiler.is_running else list(map(shape_of, tensors))
