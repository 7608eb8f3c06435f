"""A graph refuses a bprop that takes `*args`, which that of an op on lists must."""

from __future__ import annotations

import linecache
from typing import Any, Callable

_SOURCE = """\
def wrap(function):
    def with_fixed_arity({0}):
        return function({0})
    return with_fixed_arity
"""


def with_fixed_arity(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    """The same function, with `count` named parameters."""
    source = _SOURCE.format(", ".join(f"x{i}" for i in range(count)))
    file_name = f"<{__name__} {count}>"
    # MindSpore compiles from source text, which `inspect` finds here.
    linecache.cache[file_name] = (len(source), None, source.splitlines(True), file_name)
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, file_name, "exec"), namespace)
    wrapped: Callable[..., Any] = namespace["wrap"](function)
    return wrapped
