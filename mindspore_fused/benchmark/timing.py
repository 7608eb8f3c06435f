"""Checks each side of a workload, then times the sides in turn."""

from __future__ import annotations

import time
import timeit
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any, Callable, Protocol

import numpy as np

from mindspore_fused._runtime import machine, use_backend
from mindspore_fused.benchmark.mindspore_sides import MindSporeSide, explanation
from mindspore_fused.benchmark.torch_side import TorchSide
from mindspore_fused.benchmark.workloads import Workload

CALLS = 4  # In one graph, each on inputs of its own.
KINDS = {"fused": "auto", "vendor": "auto", "fallback": "fallback", "stock": "stock"}
MODES = ("compiled", "eager")


class Side(Protocol):
    def first_results(self) -> list[np.ndarray]: ...
    def seconds_per_call(self) -> float: ...


class Contest:
    """One workload's inputs and right results. A side is "pytorch" or "<kind> <mode>"."""

    def __init__(self, workload: Workload, calls: int = CALLS) -> None:
        self.workload = workload
        distinct = 1 if workload.forward.is_update else calls
        self._sets = [workload.inputs(seed) for seed in range(distinct)] * (calls // distinct)
        self._expected = workload.expected(self._sets[0], calls)
        self._routes: dict[str, str] = {}

    def route(self, policy: str) -> str:
        """What the workload runs on: "kernel", "vendor" or "fallback"."""
        if policy not in self._routes:
            with use_backend(policy):
                chosen = explanation(self.workload).backend
            self._routes[policy] = chosen if chosen in ("vendor", "fallback") else "kernel"
        return self._routes[policy]

    def policy(self, kind: str) -> str:
        """The fused side is ours, also where "auto" would take a vendor's op."""
        return "native" if kind == "fused" and self.route("auto") == "vendor" else KINDS[kind]

    def checked_side(self, name: str, torch: TorchSide | None = None) -> Side | str:
        """The side, ready to be timed, or why it cannot be."""
        side: Side
        try:
            if torch is not None and name == "pytorch":
                side = torch.with_workload(self.workload, self._sets)
            else:
                kind, mode = name.split()
                side = MindSporeSide(
                    self.policy(kind), mode == "compiled", self.workload, self._sets
                )
            results = side.first_results()
        except (RuntimeError, TypeError, ValueError) as error:
            lines = [line.strip("- ") for line in str(error).splitlines()]
            return f"failed: {' '.join(filter(None, lines))[:200]}"
        if name.startswith("stock") and not self.workload.declared.is_stock_the_same:
            return side
        return self.workload.fault(results, self._expected) or side

    def has(self, name: str) -> bool:
        """An op need not name its rivals, nor have a vendor's op, nor our kernel beside that."""
        kind, op = name.split()[0], self.workload.declared
        if kind == "vendor":
            return self.route("auto") == "vendor"
        if kind == "fused":
            return self.policy(kind) == "auto" or self.route("native") == "kernel"
        return {"stock": op.stock, "pytorch": op.pytorch}.get(kind, op) is not None

    def measure(self, names: Sequence[str], rounds: int, torch: TorchSide | None) -> dict[str, Any]:
        sides = {name: self.checked_side(name, torch) for name in names if self.has(name)}
        timed = {name: side for name, side in sides.items() if not isinstance(side, str)}
        seconds: dict[str, list[float]] = {name: [] for name in timed}
        for _ in range(rounds):
            for name, side in timed.items():
                seconds[name].append(take_turn(side.seconds_per_call))
        amount, unit = self.workload.work()
        return {
            "name": self.workload.name,
            **asdict(self.workload),
            "work": {"amount": amount, "unit": unit},
            "seconds": seconds,
            "faults": {name: side for name, side in sides.items() if isinstance(side, str)},
        }


def take_turn(run: Callable[[], float]) -> float:
    """Lets the last side's threads stop spinning, then warms this one's before it counts."""
    time.sleep(0.03)
    first = run()
    return first if first > 0.05 else run()


def machine_limits(threads: int) -> dict[str, float]:
    """Per second: the GB that a flat `a += b` moves, and the GFLOP of bare multiply-adds."""

    def best_of_five(run: Callable[[], Any]) -> float:
        return min(timeit.repeat(run, number=1, repeat=5))

    a, b = np.ones((2, threads, 25_000_000 // threads), np.float32)
    with ThreadPoolExecutor(threads) as pool:
        adding = best_of_five(lambda: list(pool.map(np.add, a, b, a)))
    multiplying = best_of_five(machine.multiply_adds)
    return {"GB": 3 * a.nbytes / adding / 1e9, "GFLOP": machine.multiply_adds() / multiplying / 1e9}
