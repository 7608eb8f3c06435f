"""Times whole training steps on PyTorch, on stock MindSpore and fused.

Needs `pip install ".[models]" torch`.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, NamedTuple

import numpy as np
import sides
from cases import CASES, DEFAULT_CASES, Case

from mindspore_fused._runtime import machine
from mindspore_fused.benchmark.torch_side import KEEP_MEMORY


class Ready(NamedTuple):
    """Each by the name of its side."""

    steps: dict[str, Callable[[], float]]  # Runs one, and returns its seconds.
    memory: dict[str, Callable[[], sides.Memory]]
    errors: dict[str, dict[str, float]]  # How far from PyTorch the check found it.


@contextmanager
def ready_sides(case: Case, threads: int) -> Iterator[Ready]:
    """Each side in a process of its own, warm, and checked against PyTorch."""
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        pools = {side: stack.enter_context(ProcessPoolExecutor(1, spawn)) for side in sides.SIDES}

        def on_each(function: Callable[[], Any]) -> dict[str, Callable[[], Any]]:
            return {side: lambda p=p: p.submit(function).result() for side, p in pools.items()}

        for loading in [p.submit(sides.load, side, case, threads) for side, p in pools.items()]:
            loading.result()
        found = {side: warm_up() for side, warm_up in on_each(sides.warm_up).items()}
        want = found.pop("pytorch")
        errors = {side: sides.check(side, got, want) for side, got in found.items()}
        yield Ready(on_each(sides.seconds), on_each(sides.memory), errors)


def measure(case: Case, rounds: int, threads: int) -> None:
    with ready_sides(case, threads) as ready:
        turns = [[step() for step in ready.steps.values()] for _ in range(rounds)]
        print(f"{case.name}: median ms, peak MB, and MB after the imports")
        for (side, memory), median in zip(ready.memory.items(), np.median(turns, axis=0)):
            print(f"  {side:20}{1000 * median:8.0f}" + "{:8.0f}{:8.0f}".format(*memory()))
        for side, errors in ready.errors.items():
            print(f"  {side} is off by:", ", ".join(f"{k} {v:.0e}" for k, v in errors.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=DEFAULT_CASES)
    parser.add_argument("--rounds", type=int, default=5, help="timings of each side")
    parser.add_argument(
        "--default-allocator",
        action="store_true",
        help="let malloc return memory, which lowers the peaks and costs page faults",
    )
    arguments, facts = parser.parse_args(), machine.describe()
    print(f"{facts['processor']}, {facts['threads']} threads, {facts['backend']}")
    os.environ.update({} if arguments.default_allocator else KEEP_MEMORY)
    for chosen in arguments.cases:
        measure(CASES[chosen], arguments.rounds, int(facts["threads"]))
