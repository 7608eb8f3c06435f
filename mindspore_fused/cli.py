"""The `mindspore-fused` command."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path

from mindspore_fused import _check
from mindspore_fused._catalog import OPS
from mindspore_fused._catalog._sample import FLOATS
from mindspore_fused._runtime import machine
from mindspore_fused.benchmark import command
from mindspore_fused.benchmark.contest import MODES
from mindspore_fused.benchmark.selection import Size


def _info(_: argparse.Namespace) -> int:
    for name, value in {**machine.describe(), **machine.backends()}.items():
        print(f"{name + ':':17}{value}")
    return 0


def _run_check(_: argparse.Namespace) -> int:
    return 0 if _check.run() else 1


def shape(text: str) -> Size:
    try:
        return Size.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def ratio(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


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
    bench.set_defaults(run=command.run)
    for flag, choices, default in (
        ("--ops", tuple(OPS), "all that fit the shapes"),
        ("--dtypes", FLOATS, "float32"),
        ("--modes", MODES, "both"),
        ("--against", ("stock", "vendor", "fallback", "pytorch"), "all"),
    ):
        listed = f"any of {', '.join(choices)}; by default {default}"
        bench.add_argument(flag, nargs="+", metavar="NAME", choices=choices, help=listed)
    shapes = "such as 4096x768; ROWSxINPUTSxOUTPUTS for dense; TENSORSxVALUES for ops on lists; "
    shapes += "BxHxSxD or BxHxLqxLkxD for attention, where H may be HEADS/KEY_HEADS"
    bench.add_argument("--shapes", nargs="+", type=shape, metavar="SHAPE", help=shapes)
    bench.add_argument("--causal", action="store_true", help="make attention causal")
    bench.add_argument("--quick", action="store_true", help="small shapes and few rounds")
    bench.add_argument("--rounds", type=count, help="timings of each side")
    bench.add_argument("--json", type=Path, metavar="FILE", help="save the results")
    bench.add_argument("--plot", type=Path, metavar="FILE", help="draw a chart")
    loading = "show a saved run instead, or given twice, compare the second with the first"
    files = {"type": Path, "metavar": "FILE", "nargs": "+", "action": "extend", "default": []}
    bench.add_argument("--load", help=loading, **files)  # type: ignore[arg-type]
    gate = "exit with 1 if the second run's speed over the first's is below this, such as 0.9"
    bench.add_argument("--fail-below", type=ratio, metavar="RATIO", help=gate)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return int(args.run(args))
    except (ValueError, OSError) as error:
        print(f"mindspore-fused: {error}", file=sys.stderr)
        return 2
