"""The report that `compare` returns."""

from __future__ import annotations

import os
from pathlib import Path

import msgspec

from mindspore_fused.benchmark import charts, results, tables
from mindspore_fused.benchmark.results import Result, Run


class Report:
    """Prints as a table. Adding two reports joins their rows, so `sum` makes a sweep."""

    def __init__(self, run: Run) -> None:
        self._run = run

    @property
    def results(self) -> list[Result]:
        """The rows. Each has a `name`, and for each side `seconds` or an entry in `faults`."""
        return self._run.results

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON, which `mindspore-fused bench --load` reads."""
        results.save(self._run, Path(path).expanduser())

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Writes a chart as PNG, SVG or PDF. Needs matplotlib."""
        charts.of_run(self._run, Path(path).expanduser())

    def __repr__(self) -> str:
        return tables.of_run(self._run)

    def __add__(self, other: Report) -> Report:
        if not isinstance(other, Report):
            return NotImplemented
        ours, theirs = self._run, other._run
        joined = msgspec.structs.replace(
            ours,
            sides=list(dict.fromkeys(ours.sides + theirs.sides)),
            pairs=list(dict.fromkeys((ours.pairs or []) + (theirs.pairs or []))),
            results=ours.results + theirs.results,
        )
        return Report(joined)

    def __radd__(self, start: int) -> Report:
        return self if isinstance(start, int) and start == 0 else NotImplemented
