"""Walks a model, applies the rules, and keeps what it takes to undo them."""

from __future__ import annotations

from typing import Any

from mindspore import nn

from mindspore_fused._runtime import forget_graphs, set_class
from mindspore_fused.fusion._change import Change, Skip
from mindspore_fused.fusion._rules import changes_for

_ABSENT = object()


class Report:
    """`fused` maps the names of cells to what they became, and `skipped` to why they did not."""

    def __init__(self) -> None:
        self.fused: dict[str, str] = {}
        self.skipped: dict[str, str] = {}
        self._originals: list[tuple[nn.Cell, Change]] = []

    def undo(self) -> None:
        """Restores the model. Weights keep the values that they have now."""
        originals, self._originals = self._originals, []
        for cell, original in reversed(originals):
            _apply(cell, original)
        if originals:
            forget_graphs([cell for cell, _ in originals])

    def __str__(self) -> str:
        lines = [f"{len(self.fused)} fused, {len(self.skipped)} skipped"]
        for verb, entries in (("fused", self.fused), ("skipped", self.skipped)):
            lines += [f"  {verb} {name or 'the model'}: {text}" for name, text in entries.items()]
        return "\n".join(lines)

    __repr__ = __str__


def fuse(model: nn.Cell) -> Report:
    """Makes the cells that it recognises run on the fused ops, in place."""
    if not isinstance(model, nn.Cell):
        raise TypeError(f"model must be a Cell, not {type(model).__name__}")
    report = Report()
    absorbed: set[int] = set()
    try:
        for name, cell in list(model.cells_and_names()):
            for attribute, outcome in [] if id(cell) in absorbed else changes_for(cell):
                path = ".".join(filter(None, (name, attribute)))
                if isinstance(outcome, Skip):
                    report.skipped[path] = outcome.reason
                    continue
                report._originals.append((cell, _inverse(cell, outcome)))
                _apply(cell, outcome)
                report.fused[path] = outcome.description
                if outcome.absorbs_children:
                    absorbed.update(id(part) for _, part in cell.cells_and_names())
    except BaseException:
        report.undo()
        raise
    if report._originals:
        forget_graphs([cell for cell, _ in report._originals])
    return report


def _inverse(cell: nn.Cell, change: Change) -> Change:
    held: dict[str, Any] = {name: vars(cell).get(name, _ABSENT) for name in change.attributes}
    return Change("", change.new_class and type(cell), held)


def _apply(cell: nn.Cell, change: Change) -> None:
    # Not setattr, which would adopt and rename Parameters.
    for name, value in change.attributes.items():
        if value is _ABSENT:
            vars(cell).pop(name, None)
        else:
            vars(cell)[name] = value
    if change.new_class:
        set_class(cell, change.new_class)
