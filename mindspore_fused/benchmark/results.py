"""What a benchmark measured, as it is saved. docs/benchmarking.md describes the file."""

# No postponed annotations: msgspec reads these, on Python 3.9 too.

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Optional

import msgspec
import numpy as np
from msgspec import Meta, Struct, field

FORMAT: Literal[1] = 1
BUSY_SHARE = 0.15  # Of the processors' time, taken by other programs.
WIDE_SPREAD = 0.10
LEAST_ROUNDS = 3  # Fewer timings have no spread to speak of.

_Amount = Annotated[float, Meta(ge=0, le=1e30)]
_Shape = Annotated[tuple[Annotated[int, Meta(ge=0, le=2**40)], ...], Meta(max_length=16)]
_Seconds = Annotated[float, Meta(ge=1e-15, le=1e15)]


class Estimate(NamedTuple):
    """A median between its quartiles, or the ratio of two such."""

    low: float
    median: float
    high: float

    @property
    def spread(self) -> float:
        return (self.high - self.low) / 2 / self.median

    def speed_over(self, other: "Estimate") -> "Estimate":
        """Both are times. The ends pair the one's best quartile with the other's worst."""
        return Estimate(other.low / self.high, other.median / self.median, other.high / self.low)


class Work(Struct):
    amount: _Amount
    unit: str  # "GB" or "GFLOP".


class Case(Struct):
    """What was timed."""

    name: str
    op: str
    shape: _Shape
    dtype: str
    backward: bool
    options: dict[str, Any]
    work: Optional[Work]


class Result(Case, omit_defaults=True):
    seconds: dict[str, Annotated[list[_Seconds], Meta(min_length=1)]]
    faults: dict[str, str]
    busy: Optional[_Amount] = None
    shapes: list[_Shape] = field(default_factory=list)  # Of each of a user's arguments.
    notes: list[str] = field(default_factory=list)

    def time(self, side: str) -> Optional[Estimate]:
        if side not in self.seconds:
            return None
        reach = 25 if len(self.seconds[side]) >= LEAST_ROUNDS else 0
        return Estimate(*np.percentile(self.seconds[side], [50 - reach, 50, 50 + reach]).tolist())

    def fastest(self, sides: Sequence[str]) -> Optional[Estimate]:
        return min(filter(None, map(self.time, sides)), key=lambda t: t.median, default=None)

    def doubts(self, *sides: str) -> list[str]:
        """Why not to trust the times of these sides, or of any if none is given."""
        chosen = sides or self.seconds
        timed = [side for side in chosen if side in self.seconds]
        found = {
            "busy": (self.busy or 0) > BUSY_SHARE,
            "wide spread": any(t and t.spread > WIDE_SPREAD for t in map(self.time, timed)),
            "few rounds": any(len(self.seconds[side]) < LEAST_ROUNDS for side in timed),
        }
        return [doubt for doubt, holds in found.items() if holds]


class Ratio(NamedTuple):
    """The speed of the fastest of some sides over that of the fastest of others."""

    heading: str
    ours: Sequence[str]
    theirs: Sequence[str]

    def of(self, result: Result) -> Optional[Estimate]:
        ours, theirs = result.fastest(self.ours), result.fastest(self.theirs)
        return ours.speed_over(theirs) if ours and theirs else None


class Run(Struct, omit_defaults=True):
    format: Literal[1]
    machine: dict[str, str]
    limits: dict[str, _Amount]
    sides: list[str]
    results: list[Result]
    pairs: Optional[list[tuple[str, str]]] = None  # None where the sides are the command's.

    def of_kind(self, kind: str) -> list[str]:
        return [side for side in self.sides if side.startswith(kind)]

    def sides_under_test(self) -> list[str]:
        """Those whose faults and regressions count."""
        return self.of_kind("fused") if self.pairs is None else self.sides

    def ratios(self) -> list[Ratio]:
        if self.pairs is not None:
            return [Ratio(f"{ours} over {theirs}", [ours], [theirs]) for ours, theirs in self.pairs]
        rivals = filter(self.of_kind, ("stock", "vendor", "pytorch"))
        return [Ratio(f"over {kind}", self.of_kind("fused"), self.of_kind(kind)) for kind in rivals]


def load(path: Path) -> Run:
    try:
        saved = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    try:
        run = msgspec.convert(saved, Run)
    except msgspec.ValidationError as error:
        raise ValueError(f"{path} is not a benchmark report of format {FORMAT}: {error}") from None
    named = [*(run.pairs or ()), *([*result.seconds, *result.faults] for result in run.results)]
    if strays := [side for sides in named for side in sides if side not in run.sides]:
        raise ValueError(f"{path} is damaged: its `sides` lack {strays[0]!r}")
    return run


def save(run: Run, path: Path) -> None:
    with replacing(path) as draft:
        draft.write_bytes(msgspec.json.encode(run) + b"\n")


def require_writable(path: Path) -> None:
    if not path.parent.is_dir() or path.is_dir():
        raise ValueError(f"cannot write {path}: it must be a file in a folder that exists")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write to, which becomes `path` once it is whole."""
    require_writable(path)
    draft = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
