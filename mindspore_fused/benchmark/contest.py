"""The sides of one of our own workloads, each checked against float64."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from mindspore_fused._runtime import use_backend
from mindspore_fused.benchmark import agreement, timing
from mindspore_fused.benchmark.mindspore_sides import MindSporeSide, explanation
from mindspore_fused.benchmark.results import Case, Result, Work
from mindspore_fused.benchmark.torch_side import TorchSide
from mindspore_fused.benchmark.workloads import Workload

CALLS = 4  # In one graph, each on inputs of its own.
KINDS = {"fused": "auto", "vendor": "auto", "fallback": "fallback", "stock": "stock"}
MODES = ("compiled", "eager")


class Side(Protocol):
    def first_results(self) -> list[np.ndarray]: ...
    def seconds_per_call(self, count: int) -> float: ...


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
            return agreement.failure(error)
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

    def measure(self, names: Sequence[str], rounds: int, torch: TorchSide | None) -> Result:
        sides = {name: self.checked_side(name, torch) for name in names if self.has(name)}
        timers = {n: s if isinstance(s, str) else s.seconds_per_call for n, s in sides.items()}
        return timing.measure(case_of(self.workload), timers, rounds)


def case_of(w: Workload) -> Case:
    assert not isinstance(w.shape, str), "a model's name has no place in a report"
    return Case(w.name, w.op, w.shape, w.dtype, w.backward, w.all_options, Work(*w.work()))
