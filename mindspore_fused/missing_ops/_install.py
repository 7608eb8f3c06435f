"""Puts the stand-ins in place of the ops that do not run, and takes them out again."""

from __future__ import annotations

from contextlib import ExitStack
from functools import wraps
from typing import Any, Callable
from unittest.mock import patch

from mindspore_fused._runtime import is_on_cpu, runs_eagerly
from mindspore_fused.missing_ops._table import Entry, table


class AddedOps:
    """`names` lists the ops that one call gave a stand-in."""

    def __init__(self, entries: list[Entry]) -> None:
        self.names = [entry.name for entry in entries]
        self._patches = ExitStack()
        for _, owner, attribute, stand_in, _ in entries:
            on_cpu = _on_cpu(stand_in, getattr(owner, attribute))
            self._patches.enter_context(patch.object(owner, attribute, on_cpu))

    def undo(self) -> None:
        """Gives MindSpore its own ops back."""
        self._patches.close()
        self.names = []

    def __repr__(self) -> str:
        return f"Stand-ins on CPU for: {', '.join(self.names) or 'nothing'}"


def add_missing_cpu_ops() -> AddedOps:
    """Lets eager code call `mint` ops that have no CPU kernel, in the whole process.

    Each gets a stand-in made of ops that have one. An op that runs already is left alone, so a
    second call does nothing, and neither does a call on another device.
    """
    entries = table() if is_on_cpu() else []
    return AddedOps([entry for entry in entries if not runs_eagerly(entry.example)])


def _on_cpu(stand_in: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (stand_in if is_on_cpu() else original)(*args, **kwargs)

    return call
