"""A graph refuses a bprop that takes `*args`, which that of an op on lists must."""

from __future__ import annotations

import itertools
import linecache
from functools import cache
from pathlib import Path
from typing import Any, Callable

Function = Callable[..., Any]

_SOURCE = """\
def wrap(function):
    def with_fixed_arity({0}):
        return function({0})
    return with_fixed_arity
"""

# MindSpore compiles from source text, which it finds by file name, and logs errors if that file
# does not exist. So each text is filed under another spelling of this file's path.
_HERE = Path(__file__)
_file_names = (f"{_HERE.parent}/{'./' * n}{_HERE.name}" for n in itertools.count(1))


@cache
def _wrapper(count: int) -> Callable[[Function], Function]:
    source = _SOURCE.format(", ".join(f"x{i}" for i in range(count)))
    file_name = next(_file_names)
    linecache.cache[file_name] = (len(source), None, source.splitlines(True), file_name)
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, file_name, "exec"), namespace)
    wrap: Callable[[Function], Function] = namespace["wrap"]
    return wrap


def with_fixed_arity(function: Function, count: int) -> Function:
    """The same function, with `count` named parameters."""
    return _wrapper(count)(function)
