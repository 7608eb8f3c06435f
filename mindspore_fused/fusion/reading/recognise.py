"""Decides what one Cell of an unknown class is, and remembers that by class and settings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from mindspore import nn

from mindspore_fused._runtime import has_own_construct, is_wrapped
from mindspore_fused.fusion._change import original_class
from mindspore_fused.fusion._plans import Cover
from mindspore_fused.fusion.reading import sightings
from mindspore_fused.fusion.reading.calls import PLAIN_ARGUMENTS, Call, Operand, parameters_of
from mindspore_fused.fusion.reading.coverage import (
    attention_covers,
    cross_entropy_covers,
    row_covers,
)
from mindspore_fused.fusion.reading.graph import Unreadable
from mindspore_fused.fusion.reading.guesses import could_be_a_loss, guesses, loss_guesses
from mindspore_fused.fusion.reading.reader import Reader
from mindspore_fused.fusion.reading.settings import Settings, Survey
from mindspore_fused.fusion.reading.views import Mismatch

MOST_CELLS = 24
_MOST_EXAMPLES = 4
_LARGEST_ROWS = 2**14
# They change a gradient, and leave no trace in a graph that takes none.
_GRADIENT_CALLS = {
    "stopgradient",
    "detach",
    "nograd",
    "insertgradientof",
    "hookbackward",
    "registerhook",
    "data",
}


class Finding(NamedTuple):
    covers: tuple[Cover, ...] = ()
    settings: Settings | None = None
    reason: str = ""  # Why it has no cover.
    held: dict[str, str] | None = None  # What its graph holds, if there was one.
    question: tuple[Any, ...] = ()  # What `recognise` was given.

    def holders(self, cell: nn.Cell) -> list[Any] | None:
        """What holds its settings in that Cell, or None if it has others."""
        return self.settings.holders(cell) if self.settings else None


_known: WeakKeyDictionary[type, list[Finding]] = WeakKeyDictionary()


def recognise(cell: nn.Cell, kinds: set[str], examples: Sequence[Call]) -> Finding:
    """`kinds` is what its words suggest."""
    parts = [part for _, part in cell.cells_and_names()]
    if len(parts) > MOST_CELLS:
        return Finding(reason="it does other work too")
    if has_own_construct(cell) or any(map(is_wrapped, parts[1:])):
        return Finding(reason="a part of it has a hook, a wrapper or a bprop")
    if not all(isinstance(v, (Operand, *PLAIN_ARGUMENTS)) for c in examples for v in c.values()):
        return Finding(reason="it takes an argument that is neither a Tensor nor a number")
    distinct = list({repr(call): call for call in examples}.values())[:_MOST_EXAMPLES]
    known = _known.setdefault(original_class(cell), [])
    question = (kinds, distinct)
    for finding in known:
        if finding.question == question and finding.holders(cell):
            return finding
    survey = Survey(cell)
    finding = _read(cell, survey, kinds, distinct)
    known.append(finding._replace(settings=survey.settings, question=question))
    return known[-1]


def _why_unread(survey: Survey, defaults: Any) -> str:
    if defaults is None:
        return "its construct takes *args, **kwargs or keyword-only arguments"
    if survey.has_effect:
        return "it has a side effect"
    is_too_long = not survey.is_whole or any(code.loops for code in survey.own_code)
    return "it has a loop, or too much code to read" if is_too_long else ""


def _shrunk(call: Call, is_loss: bool) -> Call:
    def shrink(value: Any) -> Any:
        if is_loss and isinstance(value, Operand) and value.shape:
            return value._replace(shape=(min(value.shape[0], 5), *value.shape[1:]))
        if not isinstance(value, Operand) or math.prod(value.shape) <= _LARGEST_ROWS:
            return value
        return value._replace(shape=(*[min(size, 2) for size in value.shape[:-1]], value.shape[-1]))

    return {name: shrink(value) for name, value in call.items()}


def _read(cell: nn.Cell, survey: Survey, kinds: set[str], examples: list[Call]) -> Finding:
    defaults = parameters_of(cell)
    reason = _why_unread(survey, defaults)
    if reason or defaults is None:
        return Finding(reason=reason)
    reader, attends = Reader(cell, survey, defaults), sightings.ATTENTION in kinds
    is_loss = not attends and sightings.CROSS_ENTROPY in kinds and could_be_a_loss(defaults)
    find_covers = attention_covers if attends else cross_entropy_covers if is_loss else row_covers
    groups = [[call] if attends else [_shrunk(call, is_loss), call] for call in examples]
    if not groups:
        groups = loss_guesses(survey, defaults) if is_loss else guesses(survey, defaults, attends)
    # Such a Cell is never fused, but its graph still tells the report what it holds.
    refusal = "it changes its gradient" if survey.calls & _GRADIENT_CALLS else ""
    covers: list[Cover] = []
    mismatch, failure, held = "", "", None
    for alternatives in groups:
        for call in alternatives:
            try:
                graph = reader.graph(call, widened=not (attends or is_loss))
                held = sightings.held_by(graph) if held is None else held
                if refusal:
                    return Finding(reason=refusal, held=held)
                covers += find_covers(reader, call)
                break
            except Unreadable as error:
                failure = failure or str(error)
            except Mismatch as error:
                # Attention's faults do not explain why something else is left.
                is_beside = attends and held and sightings.ATTENTION not in held
                mismatch = mismatch or ("it does other work too" if is_beside else str(error))
                if attends or graph.find("MatMul") or not held:  # Another shape would not help.
                    break
    if not (examples or mismatch):
        failure = f"its shapes are unknown, so pass example_inputs. On a guess, {failure}"
    return Finding(tuple(covers), None, "" if covers else refusal or mismatch or failure, held)
