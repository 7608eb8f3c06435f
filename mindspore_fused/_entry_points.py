"""A kernel library's C interface (csrc/core/entry_point.h), without MindSpore."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import partial
from typing import Any, Callable, Optional

from mindspore_fused._catalog._sample import Spec

Specs = Sequence[Optional[Spec]]


def _array(item_type: Any, items: Sequence[Any]) -> Any:
    return (item_type * len(items))(*items)


def _laid_out(specs: Specs) -> tuple[Any, Any, Any]:
    """The ranks, shapes and dtypes of a call."""
    given = [spec or Spec((), "none") for spec in specs]
    shapes = [_array(ctypes.c_int64, shape) for shape, _ in given]
    return (
        _array(ctypes.c_int, list(map(len, shapes))),
        _array(ctypes.POINTER(ctypes.c_int64), shapes),
        _array(ctypes.c_char_p, [dtype.encode() for _, dtype in given]),
    )


class EntryPoints:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library

    def _call(self, name: str, result_type: Any, *args: Any) -> Any:
        function = self._library[name]
        function.restype = result_type
        return function(*args)

    def has(self, symbol: str) -> bool:
        return hasattr(self._library, symbol)

    def address(self, symbol: str) -> int | None:
        return ctypes.cast(self._library[symbol], ctypes.c_void_p).value

    def refusal(self, kernel: str, leading_inputs: Specs) -> str | None:
        """Why a kernel that the library has would not take such a call, if it would not."""
        name = f"{kernel}Refusal"
        if not self.has(name):
            return None
        reason = self._call(name, ctypes.c_char_p, len(leading_inputs), *_laid_out(leading_inputs))
        return None if reason is None else str(reason.decode())

    def workspace(self, kernel: str, inputs: Specs) -> int:
        """In floats."""
        ranks, shapes, _ = _laid_out(inputs)
        return int(self._call(f"{kernel}Workspace", ctypes.c_int64, ranks, shapes))

    def launches(self, kernel: str) -> int:
        return int(self._call(f"{kernel}Launches", ctypes.c_int64))

    def open_run_log(self) -> None:
        self._call("OpenRunLog", None)

    def close_run_log(self) -> list[tuple[str, bool, int, int]]:
        """For each run: its kernel, whether MindSpore queued it, and its start and end in ns."""
        lines = map(str.split, self._call("CloseRunLog", ctypes.c_char_p).decode().splitlines())
        return [(name, way == "queued", int(start), int(end)) for name, way, start, end in lines]

    def last_error(self) -> str:
        return str(self._call("LastError", ctypes.c_char_p).decode())

    def prepared(
        self, kernel: str, addresses: Sequence[int | None], specs: Specs, stream: Any
    ) -> Callable[[], int]:
        """A call that only launches, and returns the status. Arguments are inputs, then outputs."""
        arguments = (len(specs), _array(ctypes.c_void_p, addresses), *_laid_out(specs))
        return partial(self._library[kernel], *arguments, stream, None)
