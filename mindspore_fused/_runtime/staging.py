"""Lets one Python function serve both eager calls and MindSpore's graph compiler."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Callable, TypeVar, cast

from mindspore import Tensor, jit_class, ops
from mindspore._c_expression import MixedPrecisionType
from mindspore.common import dtype as mstype
from mindspore.nn.cell import _pynative_executor
from mindspore.ops.primitive import _primexpr, jit_context
from mindspore.rewrite.common import namespace
from mindspore.rewrite.parsers.assign_parser import AssignParser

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
    if isinstance(dtype, mstype.TensorType):
        return TensorSpec(tuple(shape), dtype.element_type(), isinstance(dtype, mstype.RefType))
    return RunTimeValue() if value is None and isinstance(dtype, mstype.typing.Number) else value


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
    return cast(Function, _primexpr(function))


@staged
def is_eager() -> bool:
    return not _compiler.is_running


def leaf_for_rewriting(code: Function) -> Function:
    """Keeps amp O1, which rewrites the source of what it meets, out of a Cell class or function."""
    is_class = isinstance(code, type)
    (namespace._subtree_black_list if is_class else AssignParser._function_parse_black_list).append(
        code
    )
    return code


def is_differentiating() -> bool:
    """Whether eager autograd is recording."""
    return bool(_pynative_executor.requires_grad())


def is_tracing() -> bool:
    """Whether `ms.jit(capture_mode="trace")` is recording eager calls."""
    return jit_context() is not None


def is_constant(tensor: Tensor) -> bool:
    """In a bprop: whether nobody wants this gradient. A graph drops unused ops by itself."""
    return is_eager() and not getattr(tensor, "_requires_grad", True)


def no_gradient(given: Any) -> Tensor | None:
    """In a bprop, for an input that has none. A graph cannot add up Nones for a Tensor."""
    return None if given is None or is_eager() else ops.zeros_like(given)


def without_amp(function: Callable[..., Any], *args: Any) -> Any:
    """Calls `function` with its dtypes left alone.

    Inside an eager Cell under `to_float`, MindSpore casts the inputs of every op, which would undo
    each cast to float32. A graph casts only what the Cell itself reads.
    """
    return _call_without_amp(function, args) if is_eager() else function(*args)


def _renew_lock() -> None:
    global _eager_call
    _eager_call = threading.RLock()


# Two threads that run one eager op at once can get each other's data from MindSpore's op cache.
_eager_call = threading.RLock()
os.register_at_fork(after_in_child=_renew_lock)  # Its holder may not exist in the child.


def _call_without_amp(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    with _eager_call:
        _pynative_executor.set_mixed_precision_type(MixedPrecisionType.NOTSET, True)
        try:
            return function(*args)
        finally:
            _pynative_executor.set_mixed_precision_type(MixedPrecisionType.NOTSET, False)
