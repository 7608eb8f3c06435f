"""The MINDSPORE_FUSED_* environment variables that are read at run time."""

from __future__ import annotations

import os
from collections.abc import Sequence

MAX_THREADS = 1024


def one_of(variable: str, allowed: Sequence[str]) -> str:
    """The variable's value. The first allowed one is the default."""
    value = os.environ.get(variable) or allowed[0]
    if value not in allowed:
        raise ValueError(f"{variable} must be one of {', '.join(allowed)} here, not {value!r}")
    return value


def thread_count() -> int:
    """0 follows the process's CPU affinity, up to its cgroup's quota."""
    value = os.environ.get("MINDSPORE_FUSED_THREADS")
    if not value:
        return 0
    if not (value.isdecimal() and 1 <= int(value) <= MAX_THREADS):
        raise ValueError(
            f"MINDSPORE_FUSED_THREADS must be a whole number from 1 to {MAX_THREADS}, not {value!r}"
        )
    return int(value)
