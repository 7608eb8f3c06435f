"""How the speeds changed from one run to another."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from mindspore_fused.benchmark.results import Estimate, Result, Run

HARDWARE = ("processor", "processor_model", "threads", "device", "backend")


class Change(NamedTuple):
    """One side of one workload. A run that lacks the workload has None."""

    name: str
    side: str
    before: Result | None
    after: Result | None

    def times(self) -> list[Estimate | None]:
        return [r.time(self.side) if r else None for r in (self.before, self.after)]

    def speed(self) -> Estimate | None:
        before, after = self.times()
        return after.speed_over(before) if before and after else None

    def doubts(self) -> list[str]:
        results = filter(None, (self.before, self.after))
        return list(dict.fromkeys(d for result in results for d in result.doubts(self.side)))


def between(before: Run, after: Run) -> list[Change]:
    old, new = dict(_by_name(before)), dict(_by_name(after))
    return [
        Change(key[0], side, old.get(key), new.get(key))
        for key in old | new
        for side in dict.fromkeys(before.sides + after.sides)
        if any(side in r.seconds | r.faults for r in (old.get(key), new.get(key)) if r)
    ]


def _by_name(run: Run) -> Iterator[tuple[tuple[str, int], Result]]:
    """Rows that share a name are paired in their order."""
    seen: Counter[str] = Counter()
    for result in run.results:
        seen[result.name] += 1
        yield (result.name, seen[result.name]), result


def differences(before: Run, after: Run) -> dict[str, tuple[str, str]]:
    """The facts that both runs state of their machines, where they disagree."""
    old, new = before.machine, after.machine
    return {fact: (old[fact], new[fact]) for fact in old if new.get(fact, old[fact]) != old[fact]}


def regressions(before: Run, after: Run, least_speed: float) -> Iterator[str]:
    """A line for each side under test that has become too slow, or has lost its time."""
    gated = [c for c in between(before, after) if c.side in before.sides_under_test()]
    if not any(change.times()[0] for change in gated):
        raise ValueError("the first run timed no side under test, so the gate could never fail")
    for change in gated:
        row, speed = f"{change.name}, {change.side}", change.speed()
        if change.after and change.side in change.after.faults:
            yield f"{row}: {change.after.faults[change.side]}"
        elif not speed and change.times()[0]:
            yield f"{row}: the second run lacks it. A filter such as --ops leaves it out"
        elif speed and speed.median < least_speed:
            yield f"{row}: {speed.median:.3g}x is below {least_speed:g}x"
