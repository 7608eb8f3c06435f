"""`mindspore-fused bench`: measures or loads runs, then shows, saves and gates them."""

from __future__ import annotations

import sys
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

from rich.console import Console
from rich.progress import track

from mindspore_fused._runtime import machine
from mindspore_fused.benchmark import (
    changes,
    charts,
    isolation,
    results,
    tables,
    timing,
    torch_side,
)
from mindspore_fused.benchmark.contest import KINDS, MODES, Contest
from mindspore_fused.benchmark.results import Run
from mindspore_fused.benchmark.selection import Selection


def run(args: Namespace) -> int:
    """The status is 1 if a side under test is wrong or fails the gate."""
    # A long run must not end in an error that was plain at its start.
    if args.json:
        results.require_writable(args.json)
    if args.plot:
        charts.require_drawable(args.plot)
    if len(args.load) > 2:
        raise ValueError(f"--load shows one run or compares two, not {len(args.load)}")
    if args.fail_below is not None and len(args.load) != 2:
        raise ValueError("--fail-below compares two runs: add --load OLD --load NEW")
    if args.load and (args.quick or args.rounds):
        print("--quick and --rounds do nothing to a loaded run.", file=sys.stderr)

    chosen = Selection(args.ops, args.shapes, args.dtypes, args.causal, args.modes, args.against)
    runs = [_loaded(path, chosen) for path in args.load] or [_measured(chosen, args)]
    for option in chosen.without_effect(runs[-1]):
        print(f"{option} matches nothing in this run.", file=sys.stderr)
    if args.json:
        results.save(runs[-1], args.json)
    if len(runs) == 2:
        return _show_changes(runs[0], runs[1], args)
    (only,) = runs
    print(tables.of_run(only))
    if args.plot:
        charts.of_run(only, args.plot)
    return _has_faults(only)


def _has_faults(run: Run) -> bool:
    return any(result.faults.keys() & run.sides_under_test() for result in run.results)


def _loaded(path: Path, chosen: Selection) -> Run:
    whole = results.load(path)
    part = chosen.part_of(whole)
    if whole.results and not part.results:
        names = ", ".join(result.name for result in whole.results)
        raise ValueError(f"the filters leave nothing of {path}, which holds: {names}")
    if whole.sides_under_test() and not part.sides_under_test():
        raise ValueError(f"--modes leaves no fused side of {path}: it has {', '.join(whole.sides)}")
    return part


def _measured(chosen: Selection, args: Namespace) -> Run:
    workloads, facts = chosen.workloads(args.quick), machine.describe()
    threads, is_cpu = int(facts["threads"]), facts["device"] == "CPU"
    sides = list(filter(chosen.has_side, [f"{kind} {mode}" for kind in KINDS for mode in MODES]))
    limits = timing.machine_limits(threads) if is_cpu else {}
    with ExitStack() as stack:
        torch = None
        if chosen.has_side("pytorch") and is_cpu and torch_side.is_installed():
            torch = stack.enter_context(torch_side.TorchSide(threads))
            facts["pytorch"] = torch.version
            sides.append("pytorch")
        rounds = args.rounds or (3 if args.quick else timing.ROUNDS)
        # No thread redraws the bar while a side is timed.
        progress = track(workloads, "Measuring", console=Console(stderr=True), auto_refresh=False)
        rows = [
            isolation.measure(workload, sides, rounds)
            if is_cpu and isolation.is_large(workload)
            else Contest(workload).measure(sides, rounds, torch)
            for workload in progress
        ]
    if not any(side.startswith("vendor") for row in rows for side in (*row.seconds, *row.faults)):
        sides = [side for side in sides if not side.startswith("vendor")]
    return Run(results.FORMAT, facts, limits, sides, rows)


def _show_changes(before: Run, after: Run, args: Namespace) -> int:
    names = list(map(str, args.load))
    if not any(change.before and change.after for change in changes.between(before, after)):
        raise ValueError(f"{names[0]} and {names[1]} have no workload in common")
    print(tables.of_changes(before, after, names))
    if args.plot:
        charts.of_changes(before, after, names, args.plot)
    if args.fail_below is None:
        return _has_faults(after)
    failures = list(changes.regressions(before, after, args.fail_below))
    for failure in failures:
        print(f"Regression: {failure}.")
    if not failures:
        print(f"No side under test runs below {args.fail_below:g}x its speed in {names[0]}.")
    return bool(failures) or _has_faults(after)
