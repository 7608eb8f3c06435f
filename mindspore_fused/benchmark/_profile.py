"""Where one call spends its time, by op."""

from __future__ import annotations

import inspect
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Callable, NamedTuple

from rich import box
from rich.table import Column, Table

from mindspore_fused._runtime import devices, timeline
from mindspore_fused._runtime.timeline import Span, Timeline
from mindspore_fused.benchmark import tables, timing
from mindspore_fused.benchmark._replacements import REPLACEMENTS
from mindspore_fused.benchmark._text import rendered
from mindspore_fused.benchmark.results import BUSY_SHARE

WARM_UPS = 2  # A step's second call may compile too, as when its first has set up some state.
_COSTLY = 0.01  # A share of the call.
_LONGEST_TABLE = 15  # Past it, cheap ops of MindSpore's share one row.


@dataclass(frozen=True)
class Row:
    """All the runs of one op."""

    name: str
    is_fused: bool  # Whether it is a kernel of this package.
    calls: int
    milliseconds: float
    share: float  # Of the whole call, from 0 to 1.
    replacement: str | None  # The public name of what would do its work.
    condition: str | None  # Where that holds, for an op that has other uses too.


@dataclass(frozen=True, repr=False)
class Profile:
    """One call. Its `rows`, costliest first, and the time outside them add up to `milliseconds`."""

    rows: tuple[Row, ...]
    milliseconds: float
    outside_milliseconds: float
    is_busy: bool = False  # Whether other programs took much of the processors' time.

    def __repr__(self) -> str:
        numbers = [Column(title, justify="right") for title in ("Calls", "ms", "Share")]
        table = Table("Op", *numbers, "Fused replacement", box=box.MARKDOWN)

        def add(name: str, calls: object, milliseconds: float, advice: str = "") -> None:
            share = milliseconds / self.milliseconds
            table.add_row(name, str(calls), f"{milliseconds:.2f}", f"{share:.1%}", advice)

        cheap = [r for r in self.rows[_LONGEST_TABLE:] if not r.is_fused and r.share < _COSTLY]
        for row in [row for row in self.rows if row not in cheap]:
            advice = ", if ".join(filter(None, (row.replacement, row.condition)))
            add(row.name, row.calls, row.milliseconds, "(is fused)" if row.is_fused else advice)
        if cheap:
            add("Other ops", sum(row.calls for row in cheap), sum(r.milliseconds for r in cheap))
        add("Outside any op", "", self.outside_milliseconds)
        add("Whole call", sum(row.calls for row in self.rows), self.milliseconds)
        notes = tables.warnings([["busy"] * self.is_busy])
        if any(row.replacement and row.share >= _COSTLY for row in self.rows):
            notes.insert(
                0, "msf.fuse(model) swaps in the fused layers that fit, and lists the rest."
            )
        return rendered(table, *notes)


def profile(function: Callable[..., Any], *args: Any) -> Profile:
    """Shows where `function(*args)` spends its time, by op, on CPU.

    It makes the call three times, and records the last, so that compilation is not counted. A
    training step therefore updates its weights three times.
    """
    if not callable(function):
        raise TypeError(
            f"function must be callable, not {type(function).__name__}: "
            "write profile(step, x), and not profile(step(x))"
        )
    if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        raise TypeError("function must do its work when called, unlike a generator or a coroutine")
    if not devices.is_on_cpu():
        raise NotImplementedError(
            f"profile reads only MindSpore's CPU profiler, and the device is "
            f"{devices.current_device()}: use mindspore.profiler there"
        )
    call = partial(function, *args)
    with timeline.reserved():
        busy = timing.other_programs()
        for _ in range(WARM_UPS):
            timeline.finish(call)
        recorded = timeline.of(call)
    return replace(_report(recorded), is_busy=busy() > BUSY_SHARE)


class _Op(NamedTuple):
    name: str
    is_fused: bool = False
    part_of: str = ""  # The op that MindSpore has expanded into this one and others.

    @property
    def label(self) -> str:
        return f"{self.name} in {self.part_of}" if self.part_of else self.name

    @property
    def replacement(self) -> tuple[str | None, str | None]:
        found = REPLACEMENTS.get(self.part_of) or REPLACEMENTS.get(self.name)
        return (None, None) if self.is_fused or found is None else found


def _stock_op(node: str) -> _Op:
    name = re.sub(r"-op\d+$", "", node.rpartition("/")[2])
    whole = re.match(r"Expand/_(\w+)/", node)
    return _Op(name, part_of=whole[1] if whole and whole[1] != name else "")


def _nanoseconds(runs: Sequence[tuple[_Op, Span]], start: int, end: int) -> dict[_Op | None, float]:
    """Gives each moment in equal parts to the ops that were running, or else to None."""
    edges = [(span.start, 1, op) for op, span in runs] + [(span.end, -1, op) for op, span in runs]
    spent: defaultdict[_Op | None, float] = defaultdict(float)
    running: Counter[_Op | None] = Counter()
    last = start
    for moment, change, op in sorted(edges, key=lambda edge: edge[0]):
        now = min(max(moment, start), end)
        sharing = [*running.elements()] or [None]
        for each in sharing:
            spent[each] += (now - last) / len(sharing)
        running += Counter({op: change})  # It drops those that reach 0.
        last = now
    spent[None] += end - last
    return spent


def _report(recorded: Timeline) -> Profile:
    runs = [(_Op(span.name, is_fused=True), span) for span in recorded.ours]
    runs += [(_stock_op(span.name), span) for span in recorded.stock]
    whole = max(recorded.end - recorded.start, 1)
    spent = _nanoseconds(runs, recorded.start, recorded.start + whole)
    rows = [
        Row(op.label, op.is_fused, calls, spent[op] / 1e6, spent[op] / whole, *op.replacement)
        for op, calls in Counter(op for op, _ in runs).items()
    ]
    rows.sort(key=lambda row: -row.milliseconds)
    return Profile(tuple(rows), whole / 1e6, spent[None] / 1e6)
