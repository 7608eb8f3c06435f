"""What a rule decides about a cell."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar, Union

from mindspore import nn

from mindspore_fused._runtime import leaf_for_rewriting

SKIPS_DROPOUT = "_fused_skips_dropout"


@dataclass(frozen=True)
class Change:
    """A cell is fused by changing its class, so it stays the object that everything else knows."""

    description: str
    new_class: type | None
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Skip:
    reason: str


Outcome = Union[Change, Skip]


class Fused:
    """Its subclasses hold a `construct` for a foreign class, whose own is `_original_construct`."""

    _fused_from: ClassVar[tuple[type, type]]

    def _fused_drops(self) -> bool:
        """Whether it has an attention dropout, which keeps it off the kernel in training."""
        return False

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        return _blank, self._fused_from, self.__getstate__()  # No module holds its class.


def _blank(fused: type, onto: Any) -> Any:
    new_class: Any = _grafted(fused, onto, onto.construct)
    return new_class.__new__(new_class)


def class_name(named: Any) -> str:
    return f"{named.__module__}.{named.__qualname__}"


def original_class(cell: Any) -> Any:
    """The class that it would have without this package."""
    kind = type(cell)
    if isinstance(cell, Fused):
        return cell._fused_from[1]
    is_twin = kind.__module__.startswith("mindspore_fused.") and kind.__base__ is not nn.Cell
    return kind.__base__ if is_twin else kind


def skips_dropout(cell: Any) -> bool:
    return SKIPS_DROPOUT in vars(cell)


def graft(fused: type, cell: Any) -> type:
    """The class that `cell` gets."""
    onto: Any = cell._fused_from[1] if isinstance(cell, Fused) else type(cell)
    return _grafted(fused, onto, onto.construct)


@cache
def _grafted(fused: type, onto: Any, construct: Any) -> type:
    # In a graph `super()` means the class after the Cell's own, whichever class's code says it.
    # So that place goes to one that holds what `onto` overrides.
    inherited = {
        name: member for base in onto.__mro__[:0:-1] for name, member in vars(base).items()
    }
    overridden = [name for name in vars(onto) if name in inherited and not name.startswith("__")]
    module = {"__module__": fused.__module__}
    parent = type("Parent", (fused, onto), module | {name: inherited[name] for name in overridden})
    members = {name: vars(onto)[name] for name in overridden}
    members |= {name: getattr(fused, name) for name in overridden if name in vars(fused)}
    members |= {"_original_construct": construct, "_fused_from": (fused, onto)}
    return leaf_for_rewriting(type(f"Fused{onto.__name__}", (parent,), module | members))
