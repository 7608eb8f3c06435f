"""What `fuse` did and left, and how to take it back."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from typing import Any

from mindspore import nn

from mindspore_fused._runtime import forget_graphs, set_class
from mindspore_fused.fusion._change import SKIPS_DROPOUT, Change, Fused
from mindspore_fused.fusion._products import has_products
from mindspore_fused.nn._dense import NARROW

_ABSENT = object()
_NAMES_OF_FUSED = 3


class Report:
    """`fused` maps the names of cells to what they became, and `skipped` to why they did not.
    `dropout` maps those with attention dropout to what that means for them, and `will_fail` those
    that cannot run on this CPU to the cure."""

    def __init__(self) -> None:
        self.fused: dict[str, str] = {}
        self.skipped: dict[str, str] = {}
        self.dropout: dict[str, str] = {}
        self.will_fail: dict[str, str] = {}
        self._precision = ""
        self._classes: dict[str, str] = {}
        self._originals: list[tuple[nn.Cell, Change]] = []

    def undo(self) -> None:
        """Restores the model. Weights keep the values that they have now."""
        originals, self._originals = self._originals, []
        for cell, original in reversed(originals):
            _apply(cell, original)
            # A later `fuse` may have set these, and the next one must not find them.
            if not has_products(cell):
                vars(cell).pop(NARROW, None)
            if not isinstance(cell, Fused):
                vars(cell).pop(SKIPS_DROPOUT, None)
        if originals:
            forget_graphs([cell for cell, _ in originals])

    def _change(self, cell: nn.Cell, change: Change) -> None:
        held: dict[str, Any] = {name: vars(cell).get(name, _ABSENT) for name in change.attributes}
        self._originals.append((cell, Change("", change.new_class and type(cell), held)))
        _apply(cell, change)

    def _sort(self, names: list[str]) -> None:
        """Into the model's order, where a function follows the Cell that holds it."""
        places = {name: place for place, name in enumerate(names)}

        def place(entry: tuple[str, str]) -> tuple[int, bool]:
            is_function = entry[0] not in places
            return places[entry[0].rpartition(".")[0] if is_function else entry[0]], is_function

        self.fused = dict(sorted(self.fused.items(), key=place))
        self.skipped = dict(sorted(self.skipped.items(), key=place))

    def __str__(self) -> str:
        lines = [f"{len(self.fused)} fused, {len(self.skipped)} skipped"]
        sections = {"fused": self.fused, "skipped": self.skipped, "dropout in": self.dropout}
        sections["will fail in"] = self.will_fail
        for heading, entries in sections.items():
            groups = defaultdict(list)
            for name, text in entries.items():
                groups[self._classes.get(name, "Cell"), text].append(name or "the model")
            for (class_name, text), names in groups.items():
                lines.append(f"  {heading} {len(names)} {class_name}: {text}")
                if entries is not self.skipped and len(names) > _NAMES_OF_FUSED + 1:
                    names = [*names[:_NAMES_OF_FUSED], f"and {len(names) - _NAMES_OF_FUSED} more"]
                wrapped = textwrap.wrap(", ".join(names), 94, break_long_words=False)
                lines += [f"      {line}" for line in wrapped]
        return "\n".join([*lines, f"  {self._precision}"] if self._precision else lines)

    __repr__ = __str__


def _apply(cell: nn.Cell, change: Change) -> None:
    # Not setattr, which would adopt and rename Parameters.
    for name, value in change.attributes.items():
        if value is _ABSENT:
            vars(cell).pop(name, None)
        else:
            vars(cell)[name] = value
    if change.new_class:
        set_class(cell, change.new_class)
