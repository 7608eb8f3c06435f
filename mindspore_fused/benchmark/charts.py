"""A run, or the changes between two, as a chart."""

from __future__ import annotations

import importlib.util
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Optional

import numpy as np

from mindspore_fused.benchmark import changes, results
from mindspore_fused.benchmark.results import Estimate, Result, Run
from mindspore_fused.benchmark.tables import factor, three_digits

Sweep = list[tuple[Sequence[int], Result]]  # Each row after its shape, from the smallest.
Series = dict[str, list[Optional[Estimate]]]  # By its name in the legend: a value for each row.


def require_drawable(path: Path) -> None:
    results.require_writable(path)
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"a chart is written as .png, .svg or .pdf, not as {path.name}")
    if not importlib.util.find_spec("matplotlib"):
        raise ValueError("a chart needs matplotlib: pip install matplotlib")


def of_run(run: Run, path: Path) -> None:
    """Lines for a sweep over sizes. Else bars of the ratios, or of the times if there is none."""
    with _figure(path) as figure:
        if sweeps := _sweeps(run.results):
            _lines(figure, run.sides, sweeps)
        else:
            rows = [_marked(r.name, _marks(r)) for r in run.results]
            ratios = {r.heading: list(map(r.of, run.results)) for r in run.ratios()}
            times = {side: [_milliseconds(r, side) for r in run.results] for side in run.sides}
            has_ratios = any(map(any, ratios.values()))
            _bars(figure, rows, ratios if has_ratios else times, has_ratios)
        figure.suptitle(_machine(run), fontsize="medium")


def of_changes(before: Run, after: Run, names: Sequence[str], path: Path) -> None:
    found = changes.between(before, after)
    rows = [_marked(f"{change.name}, {change.side}", change.doubts()) for change in found]
    differ = changes.differences(before, after).keys() & changes.HARDWARE
    with _figure(path) as figure:
        _bars(figure, rows, {f"{names[1]} over {names[0]}": [c.speed() for c in found]}, True)
        figure.suptitle("The machines differ" if differ else _machine(after), fontsize="medium")


@contextmanager
def _figure(path: Path) -> Iterator[Any]:
    require_drawable(path)
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.font_manager import fontManager

    # Names are the user's: a dollar sign starts no formula, and the default font has no Chinese.
    wide = {font.name for font in fontManager.ttflist if re.search("CJK|Hei|Han Sans", font.name)}
    style = {
        "text.parse_math": False,
        "text.usetex": False,
        "font.family": ["sans-serif", *sorted(wide)[:1]],
        "svg.fonttype": "none",
    }
    with matplotlib.rc_context(style):
        figure = Figure(layout="constrained")
        yield figure
        with results.replacing(path) as draft:
            figure.savefig(draft, bbox_inches="tight")


def _machine(run: Run) -> str:
    facts = defaultdict(lambda: "?", run.machine)
    return f"{facts['backend']} on {facts['processor']}, {facts['threads']} threads"


def _marks(result: Result) -> list[str]:
    return [*result.doubts(), *(f"{side} fails" for side in result.faults)]


def _marked(name: str, marks: Sequence[str]) -> str:
    return f"{name}\n({', '.join(marks)})" if marks else name


def _milliseconds(result: Result, side: str) -> Estimate | None:
    time = result.time(side)
    return time and Estimate(*(1000 * seconds for seconds in time))


def _with_errors(values: Sequence[Estimate | None]) -> tuple[Any, Any, Any]:
    """The places that have a value, those values, and how far their error bars reach."""
    places = np.flatnonzero([value is not None for value in values])
    low, median, high = np.reshape(list(filter(None, values)), (-1, 3)).T
    return places, median, np.maximum([median - low, high - median], 0).tolist()


def _bars(figure: Any, rows: Sequence[str], series: Series, are_ratios: bool) -> None:
    series = {name: values for name, values in series.items() if any(values)}
    count = max(len(series), 1)
    longest = max((len(line) for row in rows for line in row.splitlines()), default=0)
    figure.set_size_inches(6.5 + longest / 12, 1.6 + len(rows) * (0.2 + 0.2 * count))
    axes, height, start, drawn = figure.subplots(), 0.8 / count, int(are_ratios), {}
    for i, (name, values) in enumerate(series.items()):
        places, medians, errors = _with_errors(values)
        centres = places + (i + 0.5) * height - 0.4
        drawn[name] = axes.barh(centres, medians - start, height, start, xerr=errors, capsize=2)
        for centre, median in zip(centres, medians):  # In a column, clear of the error bars.
            label = f"{factor(median)}x" if are_ratios else three_digits(median)
            place = axes.get_yaxis_transform()
            axes.text(1.01, centre, label, transform=place, va="center", color=f"C{i}")
    axes.set_yticks(range(len(rows)), rows)
    axes.use_sticky_edges = not are_ratios
    axes.margins(x=0.05)
    axes.set(ylim=(len(rows) - 0.4, -0.6), xlabel="milliseconds a call")
    if are_ratios:
        axes.set(xscale="log", xlabel="speed, as a ratio: right of 1 is faster")
        axes.axvline(1, color="black", linewidth=0.8)
        _plain_numbers(axes.xaxis)
    _legend(figure, drawn)


def _sweeps(rows: Sequence[Result]) -> dict[str, Sweep]:
    """By the kind of call. Empty unless every kind is a sweep."""
    kinds: dict[str, list[Result]] = defaultdict(list)
    for row in rows:
        options = [k if value is True else f"{k}={value}" for k, value in row.options.items()]
        words = [row.op, *options, row.dtype * (row.dtype != "float32"), "+backward" * row.backward]
        kinds[" ".join(filter(None, words))].append(row)
    found = {kind: _sweep(sizes) for kind, sizes in kinds.items()}
    return found if all(found.values()) else {}


def _sweep(rows: Sequence[Result]) -> Sweep:
    """Along the first argument that grows from row to row, if one does."""

    def grows(small: Sequence[int], large: Sequence[int]) -> bool:
        return len(small) == len(large) and small != large and all(map(int.__le__, small, large))

    for shapes in zip(*(row.shapes or [row.shape] for row in rows)):
        ordered = sorted(shapes, key=math.prod)
        if len(rows) > 1 and all(ordered[0]) and all(map(grows, ordered, ordered[1:])):
            return [(shape, rows[shapes.index(shape)]) for shape in ordered]
    return []


def _lines(figure: Any, sides: Sequence[str], sweeps: dict[str, Sweep]) -> None:
    columns = min(len(sweeps), 2)
    rows, drawn = math.ceil(len(sweeps) / columns), {}
    figure.set_size_inches(1 + 5.5 * columns, 1 + 4 * rows)
    for place, (title, sweep) in enumerate(sweeps.items(), 1):
        axes = figure.add_subplot(rows, columns, place)
        sizes = np.array([math.prod(shape) for shape, _ in sweep], float)
        for i, side in enumerate(sides):
            places, medians, errors = _with_errors([_milliseconds(r, side) for _, r in sweep])
            if places.size:
                style = {"color": f"C{i}", "marker": ".", "capsize": 2}
                drawn[side] = axes.errorbar(sizes[places], medians, errors, **style)
        axes.set(title=title, xscale="log", yscale="log", ylabel="milliseconds a call")
        ticks = ["x".join(map(str, shape)) + " *" * bool(_marks(row)) for shape, row in sweep]
        axes.set_xticks(sizes, ticks, rotation=30, ha="right", fontsize=8)
        axes.set_xticks([], minor=True)
        if marks := dict.fromkeys(mark for _, row in sweep for mark in _marks(row)):
            axes.set_xlabel(f"* {', or '.join(marks)}")
        _plain_numbers(axes.yaxis)
    _legend(figure, drawn)


def _plain_numbers(axis: Any) -> None:
    """A logarithmic axis would label itself with formulas."""
    from matplotlib.ticker import LogLocator, NullFormatter

    low, high = sorted(axis.get_view_interval())
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def _legend(figure: Any, drawn: dict[str, Any]) -> None:
    if not drawn:
        return
    place = {"loc": "outside lower center", "ncols": min(len(drawn), 4), "frameon": False}
    # Named afterwards, or a name that starts with an underscore would be left out.
    legend = figure.legend(drawn.values(), ["name"] * len(drawn), **place)
    for text, name in zip(legend.get_texts(), drawn):
        text.set_text(name)
