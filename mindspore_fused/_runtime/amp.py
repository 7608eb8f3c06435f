"""Keeps MindSpore's automatic mixed precision out of our code."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Callable

from mindspore_fused._runtime import eager_lock
from mindspore_fused._runtime.private_apis import (
    NO_MIXED_PRECISION,
    cells_not_rewritten,
    functions_not_rewritten,
    pynative_executor,
)
from mindspore_fused._runtime.staging import Function, is_eager

_DEEPEST_CELL = 32
_MOST_LATE_ERRORS = 100


def leaf_for_rewriting(code: Function) -> Function:
    """Keeps amp O1, which rewrites the source of what it meets, out of a Cell class or function."""
    (cells_not_rewritten if isinstance(code, type) else functions_not_rewritten).append(code)
    return code


def without_amp(function: Callable[..., Any], *args: Any) -> Any:
    """Calls `function` with its dtypes left alone.

    Inside an eager Cell under `to_float`, MindSpore casts the inputs of every op, which would undo
    each cast to float32. A graph casts only what the Cell itself reads.

    Check arguments before: an exception in `function` turns amp off for the rest of that Cell.
    """
    return _call_without_amp(function, args) if is_eager() else function(*args)


def _call_without_amp(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    with eager_lock.lock:
        pynative_executor.set_mixed_precision_type(NO_MIXED_PRECISION, True)
        try:
            result = function(*args)
        except BaseException:
            _recover()
            raise
        pynative_executor.set_mixed_precision_type(NO_MIXED_PRECISION, False)
        return result


def _recover() -> None:
    # The ops that a failed call has queued would fail inside the next one.
    for _ in range(_MOST_LATE_ERRORS):
        with suppress(Exception):
            pynative_executor.sync()
            break
    # Most of MindSpore's errors empty the stack of modes, nothing says which, and a pop from an
    # empty one corrupts the process. So leave spare entries, for the Cells around us too.
    for _ in range(_DEEPEST_CELL):
        pynative_executor.set_mixed_precision_type(NO_MIXED_PRECISION, True)
