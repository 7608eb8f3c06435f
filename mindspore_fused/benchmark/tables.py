"""A run, or the changes between two, as text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.table import Table

from mindspore_fused.benchmark import changes
from mindspore_fused.benchmark._text import rendered
from mindspore_fused.benchmark.results import (
    BUSY_SHARE,
    LEAST_ROUNDS,
    WIDE_SPREAD,
    Estimate,
    Result,
    Run,
)

_UNITS = "Milliseconds a call: median ± half the interquartile range."
_WARNINGS = {
    "busy": f"other programs took over {BUSY_SHARE:.0%} of the processors' time. Times and ratios "
    "can then be wrong many times over: measure again on an idle machine",
    "wide spread": f"a time has a spread of over ±{WIDE_SPREAD:.0%}. Try more rounds",
    "few rounds": f"the spread is unknown with fewer than {LEAST_ROUNDS} rounds",
}


def of_run(run: Run) -> str:
    ratios, results = run.ratios(), run.results
    columns = [("workload", [result.name for result in results])]
    columns += [(side, [_time(result, side) for result in results]) for side in run.sides]
    columns += [(r.heading, [_ratio(r.of(result)) for result in results]) for r in ratios]
    if any(result.work for result in results):
        columns.append(("fused, share of limit", [_throughput(run, result) for result in results]))
    doubts = [result.doubts() for result in results]
    caption = _UNITS
    if limits := [f"{rate:.0f} {unit}/s" for unit, rate in run.limits.items()]:
        caption += f" Limits here: {', '.join(limits)}."
    faults = [f"{r.name}, {side}: {fault}" for r in results for side, fault in r.faults.items()]
    notes = [f"Note on {result.name}, {note}." for result in results for note in result.notes]
    return _page(_table(columns, doubts), caption, *faults, *notes, *warnings(doubts))


def of_changes(before: Run, after: Run, names: Sequence[str]) -> str:
    found = changes.between(before, after)
    columns = [
        ("workload", [change.name for change in found]),
        ("side", [change.side for change in found]),
        ("first", [_time(change.before, change.side) or "absent" for change in found]),
        ("second", [_time(change.after, change.side) or "absent" for change in found]),
        ("second over first", [_ratio(change.speed()) for change in found]),
        ("range", [_range(change) for change in found]),
    ]
    doubts = [change.doubts() for change in found]
    caption = f"{_UNITS} The first run is {names[0]}, and the second {names[1]}."
    faults = [
        f"{name}: {result.name}, {side}: {fault}"
        for name, run in zip(names, (before, after))
        for result in run.results
        for side, fault in result.faults.items()
    ]
    notes = [*faults, *_machines(before, after), *warnings(doubts)]
    return _page(_table(columns, doubts, of_text=2), caption, *notes)


def _page(table: Table, *lines: str) -> str:
    return "\n".join([rendered(table), "", *lines])


def _table(
    columns: list[tuple[str, list[str]]], doubts: list[list[str]], of_text: int = 1
) -> Table:
    """The first `of_text` columns hold names, and the others numbers."""
    table = Table(box=box.MARKDOWN)
    for i, (heading, _) in enumerate(columns):
        table.add_column(heading, justify="left" if i < of_text else "right")
    cells = [column for _, column in columns]
    if any(doubts):
        table.add_column("warning")
        cells.append([", ".join(row) for row in doubts])
    for row in zip(*cells):
        table.add_row(*row)
    return table


def three_digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _time(result: Result | None, side: str) -> str:
    if result and side in result.faults:
        return "fails"
    if not result or not (time := result.time(side)):
        return ""
    spread = f" ±{time.spread:.0%}" if len(result.seconds[side]) >= LEAST_ROUNDS else ""
    return three_digits(1000 * time.median) + spread


def _ratio(ratio: Estimate | None) -> str:
    return f"{factor(ratio.median)}x" if ratio else ""


def factor(value: float) -> str:
    return f"{value:.2f}" if value >= 0.1 else f"{value:.2g}"


def _range(change: changes.Change) -> str:
    speed = change.speed()
    if not speed or "few rounds" in change.doubts():
        return ""
    return f"{factor(speed.low)} to {factor(speed.high)}"


def _throughput(run: Run, result: Result) -> str:
    time, work = result.fastest(run.of_kind("fused")), result.work
    if not time or not work:
        return ""
    rate, limit = work.amount / time.median, run.limits.get(work.unit)
    return f"{three_digits(rate)} {work.unit}/s" + (f", {rate / limit:.1%}" if limit else "")


def _machines(before: Run, after: Run) -> Iterator[str]:
    facts = changes.differences(before, after)
    if facts.keys() & changes.HARDWARE:
        yield "Warning: the machines differ, so a ratio need not mean that the code has changed."
    for fact, (old, new) in facts.items():
        yield f"{fact}: {old} in the first run, and {new} in the second."


def warnings(doubts: Iterable[list[str]]) -> list[str]:
    found = {doubt for row in doubts for doubt in row}
    return [f"Warning, {doubt}: {text}." for doubt, text in _WARNINGS.items() if doubt in found]
