"""A benchmark's results as JSON, a table and a chart."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.table import Table

FORMAT = 1

Report = dict[str, Any]  # Described in docs/performance.md.

_RIVALS = {"stock": "stock MindSpore", "vendor": "the vendor's op", "pytorch": "PyTorch"}


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    draft = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def save(report: Report, path: Path) -> None:
    with _replacing(path) as draft:
        draft.write_text(json.dumps(report) + "\n")


def load(path: Path) -> Report:
    try:
        report = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(report, dict) or report.get("format") != FORMAT:
        raise ValueError(f"{path} is not a benchmark report of format {FORMAT}")
    return report


def _fastest(result: dict[str, Any], kind: str) -> float | None:
    medians = [
        np.median(times) for name, times in result["seconds"].items() if name.startswith(kind)
    ]
    return float(min(medians)) if medians else None


def _speed_up(result: dict[str, Any], over: str) -> float | None:
    ours, theirs = _fastest(result, "fused"), _fastest(result, over)
    return theirs / ours if ours and theirs else None


def _time(result: dict[str, Any], side: str) -> str:
    if side in result["faults"]:
        return "fails"
    if side not in result["seconds"]:
        return ""
    low, median, high = np.percentile(result["seconds"][side], [25, 50, 75])
    return f"{1000 * median:.3g} ±{(high - low) / 2 / median:.0%}"


def _throughput(result: dict[str, Any], limits: dict[str, float]) -> str:
    seconds, unit = _fastest(result, "fused"), result["work"]["unit"]
    if seconds is None:
        return ""
    rate = result["work"]["amount"] / seconds
    return f"{rate:.0f} {unit}/s" + (f", {rate / limits[unit]:.0%}" if limits.get(unit) else "")


def table(report: Report) -> Table:
    sides, limits = report["sides"], report["limits"]
    rivals = [kind for kind in _RIVALS if any(s.startswith(kind) for s in sides)]
    caption = "Milliseconds a call: median ± half the interquartile range."
    if limits:
        caption += f" Limits here: {limits['GB']:.0f} GB/s, {limits['GFLOP']:.0f} GFLOP/s."
    result_table = Table("workload", caption=caption, box=box.MARKDOWN)
    for heading in (*sides, *(f"over {rival}" for rival in rivals), "fused, share of limit"):
        result_table.add_column(heading, justify="right")
    for result in report["results"]:
        ratios = [_speed_up(result, rival) for rival in rivals]
        result_table.add_row(
            result["name"],
            *(_time(result, side) for side in sides),
            *(f"{ratio:.2f}x" if ratio else "" for ratio in ratios),
            _throughput(result, limits),
        )
    return result_table


def plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    results = report["results"][::-1]
    figure = Figure(figsize=(9, 1.5 + 0.38 * len(results)), layout="constrained")
    axes = figure.subplots()
    for rival, label in _RIVALS.items():
        shift = 0.2 if rival == "stock" else -0.2  # PyTorch runs only on CPU, which has no vendor.
        ratios = {row: x for row, result in enumerate(results) if (x := _speed_up(result, rival))}
        if ratios:
            values = np.array(list(ratios.values()))
            bars = axes.barh(np.add(list(ratios), shift), values - 1, 0.4, 1, label=f"over {label}")
            axes.bar_label(bars, [f"{value:.1f}x" for value in values], padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(results)), [result["name"] for result in results])
    machine = report["machine"]
    axes.set(
        xscale="log", xlabel="speed-up", title=f"{machine['backend']} on {machine['processor']}"
    )
    axes.margins(x=0.1, y=0.01)
    if axes.containers:
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
    with _replacing(path) as draft:
        figure.savefig(draft)
