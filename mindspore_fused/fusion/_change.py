"""What a rule decides about a cell."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cache
from typing import Any, Union

from mindspore_fused._runtime import leaf_for_rewriting


@dataclass(frozen=True)
class Change:
    """A cell is fused by changing its class, so it stays the object that everything else knows."""

    description: str
    new_class: type | None
    attributes: dict[str, Any] = field(default_factory=dict)
    absorbs_children: bool = False


@dataclass(frozen=True)
class Skip:
    reason: str


Outcome = Union[Change, Skip]


class Fused:
    """Its subclasses hold a `construct` for a foreign class, whose own is `_original_construct`."""


def graft(fused: type, cell: Any) -> type:
    """The class that `cell` gets."""
    return _grafted(fused, cell.__class__)


@cache
def _grafted(fused: type, onto: Any) -> type:
    members = {"_original_construct": onto.construct, "__module__": fused.__module__}
    return leaf_for_rewriting(type(f"Fused{onto.__name__}", (fused, onto), members))
