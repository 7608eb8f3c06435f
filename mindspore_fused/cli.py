"""The `mindspore-fused` command."""

from __future__ import annotations

import argparse
import importlib.util
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from rich.console import Console
from rich.progress import track

from mindspore_fused import _check
from mindspore_fused._catalog import OPS
from mindspore_fused._catalog._sample import FLOATS
from mindspore_fused._runtime import machine
from mindspore_fused.benchmark import report, timing, torch_side, workloads
from mindspore_fused.benchmark.workloads import Workload


def _info(_: argparse.Namespace) -> int:
    for name, value in {**machine.describe(), **machine.backends()}.items():
        print(f"{name + ':':17}{value}")
    return 0


def _run_check(_: argparse.Namespace) -> int:
    return 0 if _check.run() else 1


def _chosen_workloads(args: argparse.Namespace) -> list[Workload]:
    chosen = [
        w for w in (workloads.QUICK if args.quick else workloads.STANDARD) if w.op in args.ops
    ]
    if args.shapes:
        chosen = workloads.with_backward([Workload(op, s) for op in args.ops for s in args.shapes])
    if args.causal:
        chosen = [
            replace(w, options={"causal": True}) if w.op == "attention" else w for w in chosen
        ]
    return [replace(workload, dtype=dtype) for workload in chosen for dtype in args.dtypes]


def _measure(args: argparse.Namespace) -> report.Report:
    chosen, facts = _chosen_workloads(args), machine.describe()
    threads, is_cpu = int(facts["threads"]), facts["device"] == "CPU"
    kinds = [kind for kind in timing.KINDS if kind == "fused" or kind in args.against]
    sides = [f"{kind} {mode}" for kind in kinds for mode in timing.MODES if mode in args.modes]
    limits = timing.machine_limits(threads) if is_cpu else {}
    with ExitStack() as stack:
        torch = None
        if "pytorch" in args.against and is_cpu and torch_side.is_installed():
            torch = stack.enter_context(torch_side.TorchSide(threads))
            facts["pytorch"] = torch.version
            sides.append("pytorch")
        rounds = args.rounds or (3 if args.quick else 11)
        # No thread redraws the bar while a side is timed.
        progress = track(chosen, "Measuring", console=Console(stderr=True), auto_refresh=False)
        results = [timing.Contest(workload).measure(sides, rounds, torch) for workload in progress]
    if not any(side.startswith("vendor") for r in results for side in r["seconds"] | r["faults"]):
        sides = [side for side in sides if not side.startswith("vendor")]
    header = {"format": report.FORMAT, "machine": facts, "limits": limits, "sides": sides}
    return {**header, "results": results}


def _bench(args: argparse.Namespace) -> int:
    # A long run must not end in an error that was plain at its start.
    for path in filter(None, (args.json, args.plot)):
        if not path.parent.is_dir() or path.is_dir():
            raise ValueError(f"cannot write {path}: it must be a file in a folder that exists")
    if args.plot and args.plot.suffix not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot writes .png, .svg or .pdf, not {args.plot.name}")
    if args.plot and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib: pip install matplotlib")

    measured = report.load(args.load) if args.load else _measure(args)
    if args.json:
        report.save(measured, args.json)
    Console(width=None if sys.stdout.isatty() else 240).print(report.table(measured))
    faults = [(r["name"], *fault) for r in measured["results"] for fault in r["faults"].items()]
    for name, side, fault in faults:
        print(f"{name}, {side}: {fault}")
    if args.plot:
        report.plot(measured, args.plot)
    return int(any(side.startswith("fused") for _, side, _ in faults))


def shape(text: str) -> tuple[int, ...]:
    return tuple(map(count, text.split("x")))


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("mindspore-fused")
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("info", help="versions, device and backends").set_defaults(run=_info)
    commands.add_parser("check", help="compare every op with float64").set_defaults(run=_run_check)
    bench = commands.add_parser("bench", help="time ops beside stock MindSpore and PyTorch")
    bench.set_defaults(run=_bench)
    ops, rivals = tuple(OPS), ("stock", "vendor", "fallback", "pytorch")
    for flag, choices, default in (
        ("--ops", ops, ops),
        ("--dtypes", FLOATS, ("float32",)),
        ("--modes", timing.MODES, timing.MODES),
        ("--against", rivals, rivals),
    ):
        listed = f"any of {', '.join(choices)}; " + ("all" if default is choices else default[0])
        options = {"choices": choices, "default": default, "help": f"{listed} by default"}
        bench.add_argument(flag, nargs="+", metavar="NAME", **options)  # type: ignore[arg-type]
    shapes = "such as 4096x768; BxHxSxD or BxHxLqxLkxD for attention; ROWSxINxOUT for dense; "
    shapes += "TENSORSxVALUES for ops on lists"
    bench.add_argument("--shapes", nargs="+", type=shape, metavar="SHAPE", help=shapes)
    bench.add_argument("--causal", action="store_true", help="make attention causal")
    bench.add_argument("--quick", action="store_true", help="small shapes and few rounds")
    bench.add_argument("--rounds", type=count, help="timings of each side")
    bench.add_argument("--json", type=Path, metavar="FILE", help="save the results")
    bench.add_argument("--plot", type=Path, metavar="FILE", help="draw a chart")
    bench.add_argument("--load", type=Path, metavar="FILE", help="show saved results instead")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return int(args.run(args))
    except (ValueError, OSError) as error:
        print(f"mindspore-fused: {error}", file=sys.stderr)
        return 2
