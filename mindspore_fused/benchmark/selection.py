"""Which workloads and sides the command's options choose, to measure or from a loaded run."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import msgspec

from mindspore_fused._catalog import OPS
from mindspore_fused.benchmark import workloads
from mindspore_fused.benchmark.results import Result, Run
from mindspore_fused.benchmark.workloads import Workload

_LONGEST_LIST = 256  # Unless its op is asked for: a graph on a longer one compiles for minutes.


class Size(NamedTuple):
    """A shape as it is typed, such as 4096x768. In 1x32/8x512x128, 32 heads share 8 key heads."""

    shape: tuple[int, ...]
    key_heads: int | None = None

    @classmethod
    def parse(cls, text: str) -> Size:
        pattern = r"(N)(?:x(N)(?:/(N))?)?((?:xN)*)".replace("N", r"0*[1-9]\d*")
        if not (found := re.fullmatch(pattern, re.sub("[X×]", "x", text))):  # noqa: RUF001
            raise ValueError(f"{text} is not a shape such as 4096x768 or 1x32/8x1x4096x128")
        first, heads, key_heads, rest = found.groups()
        shape = tuple(int(size) for size in (first, heads, *rest.split("x")) if size)
        return cls(shape, int(key_heads) if key_heads else None)


class Selection(NamedTuple):
    """An option that was not given is None."""

    ops: Sequence[str] | None
    sizes: Sequence[Size] | None
    dtypes: Sequence[str] | None
    causal: bool
    modes: Sequence[str] | None
    against: Sequence[str] | None

    def has_side(self, side: str) -> bool:
        kind, _, mode = side.partition(" ")
        is_rival = kind != "fused"
        return (not is_rival or _allows(self.against, kind)) and (
            not mode or _allows(self.modes, mode)
        )

    def workloads(self, is_quick: bool) -> list[Workload]:
        if self.sizes:
            chosen = workloads.with_backward(_fitting(self.ops, self.sizes))
        else:
            declared = workloads.QUICK if is_quick else workloads.STANDARD
            chosen = [workload for workload in declared if _allows(self.ops, workload.op)]
        if self.causal:
            chosen = [_causal(w) if w.op == "attention" else w for w in chosen]
        typed = [replace(w, dtype=dtype) for w in chosen for dtype in self.dtypes or ["float32"]]
        return list({workload.name: workload for workload in typed}.values())

    def part_of(self, run: Run) -> Run:
        # A user's own sides have no kind and no mode.
        sides = [side for side in run.sides if run.pairs is not None or self.has_side(side)]
        rows = [
            msgspec.structs.replace(
                result,
                seconds={side: times for side, times in result.seconds.items() if side in sides},
                faults={side: fault for side, fault in result.faults.items() if side in sides},
            )
            for result in run.results
            if self._has_row(result)
        ]
        return msgspec.structs.replace(run, sides=sides, results=rows)

    def without_effect(self, run: Run) -> list[str]:
        """The options that ask for what the run does not hold."""
        words = {word for side in run.sides for word in side.split()}
        ops, dtypes = {r.op for r in run.results}, {r.dtype for r in run.results}
        asked = {"ops": ops, "dtypes": dtypes, "modes": words, "against": words}
        idle = [f"--{k} {v}" for k in asked for v in getattr(self, k) or () if v not in asked[k]]
        return idle + ["--causal"] * (self.causal and "attention" not in ops)

    def _has_row(self, result: Result) -> bool:
        is_full_attention = result.op == "attention" and not result.options.get("causal")
        sizes = [Size(s, result.options.get("key_heads")) for s in (result.shape, *result.shapes)]
        return (
            _allows(self.ops, result.op)
            and any(_allows(self.sizes, size) for size in sizes)
            and _allows(self.dtypes, result.dtype)
            and not (self.causal and is_full_attention)
        )


def _allows(chosen: Sequence[object] | None, value: object) -> bool:
    return chosen is None or value in chosen


def _fitting(ops: Sequence[str] | None, sizes: Sequence[Size]) -> list[Workload]:
    """Each op at each size that it can take. Every size, and every op asked for, must be used."""
    found, refusals = {}, {}
    for op, size in product(ops or OPS, sizes):
        try:
            found[op, size] = Workload(op, size.shape, key_heads=size.key_heads)
        except ValueError as error:
            refusals[op, size] = error
    used_ops, used_sizes = {op for op, _ in found}, {size for _, size in found}
    for (op, size), refusal in refusals.items():
        if ops and (op not in used_ops or size not in used_sizes):
            raise refusal
        if size not in used_sizes and size.key_heads:
            raise refusals["attention", size]
        if size not in used_sizes:
            raise ValueError(f"no op takes a shape of {len(size.shape)} axes")
    long = [
        (op, size)
        for (op, size), workload in found.items()
        if not ops and workload.forward.has_lists and size.shape[0] > _LONGEST_LIST
    ]
    if long:
        names = ", ".join(dict.fromkeys(op for op, _ in long))
        note = f"On lists of over {_LONGEST_LIST} tensors, these run only if --ops names them"
        print(f"{note}: {names}.", file=sys.stderr)
    return [workload for key, workload in found.items() if key not in long]


def _causal(workload: Workload) -> Workload:
    """Queries that follow a cache of keys see all of it."""
    lengths = list(map(int, workload.shape[2:-1]))
    queries, keys = lengths[0], lengths[-1]
    corner = True if queries == keys else "bottom_right" if queries < keys else "top_left"
    return replace(workload, options={"causal": corner})
