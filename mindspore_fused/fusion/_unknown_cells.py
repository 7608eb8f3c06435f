"""Decides about the Cells of a model that no rule knows, from the leaves up."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mindspore import nn

from mindspore_fused.fusion._change import Outcome, Skip, original_class
from mindspore_fused.fusion._planned import change_for
from mindspore_fused.fusion._plans import LayerNorm, RmsNorm
from mindspore_fused.fusion._rules import if_faster
from mindspore_fused.fusion.reading import sightings
from mindspore_fused.fusion.reading.calls import Call
from mindspore_fused.fusion.reading.recognise import Finding, recognise
from mindspore_fused.fusion.reading.settings import is_library

_MOST_FAILURES = 3  # For one class. Its other Cells then get the last answer.


class _Rest(NamedTuple):
    """What a Cell leaves for the one around it to explain."""

    words: set[str]
    listed: set[str]  # The kinds among them that the report has already.
    is_partly_fused: bool


class UnknownCells:
    def __init__(self, ruled: set[int], examples: Mapping[int, Sequence[Call]]) -> None:
        self._ruled, self._examples = ruled, examples
        self._rests: dict[int, _Rest] = {}
        self._failures: dict[type, list[Finding]] = defaultdict(list)
        self.outcomes: dict[int, Outcome] = {}

    def visit(self, cell: nn.Cell) -> _Rest:
        if id(cell) not in self._rests:
            self._rests[id(cell)] = _Rest(set(), set(), True)
            rests = [self.visit(child) for child in cell.cells()]
            if id(cell) not in self._ruled:
                self._rests[id(cell)] = self._decide(cell, rests)
        return self._rests[id(cell)]

    def _decide(self, cell: nn.Cell, rests: list[_Rest]) -> _Rest:
        own = sightings.words_of(cell)
        words = own.union(*[rest.words for rest in rests])
        listed = set().union(*[rest.listed for rest in rests])
        is_partly_fused = any(rest.is_partly_fused for rest in rests)
        if is_library(cell):
            return _Rest(words, listed, is_partly_fused)
        for child in filter(is_library, cell.cells()):
            own |= sightings.words_of(child)
        likely = sightings.likely(own | _words_of_helpers(cell, rests))
        unlisted = likely | (sightings.possible(words) - listed)
        kinds = unlisted if is_partly_fused else sightings.possible(words)
        if not kinds:
            return _Rest(words, listed, is_partly_fused)

        finding = self._recognise(cell, kinds)
        if finding.covers:
            return self._fuse(cell, finding, words)
        held = {kind: kind for kind in likely} if finding.held is None else finding.held
        held = {kind: exactly for kind, exactly in held.items() if kind in unlisted}
        if held:
            self.outcomes[id(cell)] = _skip(sorted(held.values()), finding)
        return _Rest(words, listed | set(held), is_partly_fused)

    def _recognise(self, cell: nn.Cell, kinds: set[str]) -> Finding:
        failures = self._failures[original_class(cell)]
        if len(failures) >= _MOST_FAILURES:
            return failures[-1]
        finding = recognise(cell, kinds, self._examples.get(id(cell), ()))
        if finding.settings and not finding.covers and finding not in failures:
            failures.append(finding)
        return finding

    def _fuse(self, cell: nn.Cell, finding: Finding, words: set[str]) -> _Rest:
        for _, part in cell.cells_and_names():
            self.outcomes.pop(id(part), None)
        plan = finding.covers[0].plan
        change = change_for(cell, finding)
        is_norm = isinstance(plan, LayerNorm)  # Its fallback is stock's fused op, which is a gain.
        self.outcomes[id(cell)] = change if is_norm else if_faster(change, original_class(cell))
        # The Cell around it may scale it.
        if isinstance(plan, (LayerNorm, RmsNorm)) and not plan.weight:
            return _Rest(words, sightings.possible(words), False)
        return _Rest(set(), set(), True)


def _words_of_helpers(cell: nn.Cell, rests: list[_Rest]) -> set[str]:
    """A child without Parameters, such as a masked softmax, is a step of its parent's formula.
    One that suggests something by itself has been judged already."""
    helpers = [r for child, r in zip(cell.cells(), rests) if not any(child.parameters_and_names())]
    return set().union(*[rest.words for rest in helpers if not sightings.likely(rest.words)])


def _skip(kinds: list[str], finding: Finding) -> Skip:
    verb = "seems to hold" if finding.held is None else "holds"
    lines = "; ".join(sightings.BY_HAND[kind] for kind in kinds)
    return Skip(f"it {verb} {' and '.join(kinds)}, but {finding.reason}. By hand: {lines}")
