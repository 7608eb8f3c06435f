"""Times whole training steps on PyTorch, on stock MindSpore and fused.

Needs `pip install ".[models,plot]" torch`.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

import sides
from cases import CASES, DEFAULT_CASES, Case

from mindspore_fused._runtime import machine
from mindspore_fused.benchmark import charts, results, tables, timing
from mindspore_fused.benchmark.torch_side import KEEP_MEMORY
from mindspore_fused.cli import count

PAIRS = [("fused", "stock"), ("fused", "pytorch")]


def measure(case: Case, rounds: int, threads: int) -> results.Result:
    """Each side in a process of its own, warm, and checked against PyTorch."""
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        pools = {side: stack.enter_context(ProcessPoolExecutor(1, spawn)) for side in sides.SIDES}
        for loading in [p.submit(sides.load, side, case, threads) for side, p in pools.items()]:
            loading.result()
        found = {side: pool.submit(sides.warm_up).result() for side, pool in pools.items()}
        for side, got in found.items():
            sides.check(side, got, found["pytorch"])

        # A step is too long to need repeating.
        timers = {
            side: lambda _, p=p: p.submit(sides.seconds).result() for side, p in pools.items()
        }
        row = results.Case(case.name, case.model, case.shape, "float32", False, {}, None)
        result = timing.measure(row, timers, rounds)
        print(f"{case.name}: peak MB, and MB after the imports", flush=True)
        for side, pool in pools.items():
            print("  {:20}{:8,.0f}{:8,.0f}".format(side, *pool.submit(sides.memory).result()))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=DEFAULT_CASES)
    parser.add_argument("--rounds", type=count, default=7, help="timings of each side")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw a chart")
    parser.add_argument(
        "--default-allocator",
        action="store_true",
        help="let malloc return memory, which lowers the peaks and costs page faults",
    )
    args, facts = parser.parse_args(), {**machine.describe(), "pytorch": version("torch")}
    try:
        if args.json:
            results.require_writable(args.json)
        if args.plot:
            charts.require_drawable(args.plot)
    except ValueError as error:
        parser.error(str(error))

    os.environ.update({} if args.default_allocator else KEEP_MEMORY)
    rows = [measure(CASES[name], args.rounds, int(facts["threads"])) for name in args.cases]
    run = results.Run(results.FORMAT, facts, {}, list(sides.SIDES), rows, PAIRS)
    print(tables.of_run(run))
    if args.json:
        results.save(run, args.json)
    if args.plot:
        charts.of_run(run, args.plot)
    raise SystemExit(any(row.faults for row in rows))


if __name__ == "__main__":
    main()
