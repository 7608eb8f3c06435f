"""Times sides in turn, and notes how busy the machine was. Every benchmark here goes through it."""

from __future__ import annotations

import math
import os
import time
import timeit
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Callable

import msgspec
import numpy as np
import psutil

from mindspore_fused._runtime import machine
from mindspore_fused.benchmark import agreement
from mindspore_fused.benchmark.results import Case, Result

ROUNDS = 11

# Makes so many calls in a row, waits for them, and returns the seconds of one.
Timer = Callable[[int], float]

_PAUSE = 0.03  # The last side's threads stop spinning meanwhile.
_LEAST_SECONDS = 0.01  # Of one timing.
_LONG_CALL = 0.05  # Such a call hardly feels cold caches.
_CLOCK_TICK = 0.01  # Of the system's accounts.


def timer(call: Callable[[], Any]) -> Timer:
    def seconds_per_call(count: int) -> float:
        machine.wait()
        start = time.perf_counter()
        for _ in range(count):
            call()
        machine.wait()
        return (time.perf_counter() - start) / count

    return seconds_per_call


def take_turn(side: Timer) -> float:
    """A first call wakes the side's threads. Short calls are then repeated, to outlast the wait."""
    time.sleep(_PAUSE)
    seconds = side(1)
    if seconds > _LONG_CALL:
        return seconds
    return side(math.ceil(_LEAST_SECONDS / side(1)))


def measure(case: Case, sides: Mapping[str, Timer | str], rounds: int, warm_ups: int = 0) -> Result:
    """Each side has been checked, or else is the reason why it cannot be timed."""
    faults = {name: side for name, side in sides.items() if isinstance(side, str)}
    seconds: dict[str, list[float]] = {name: [] for name in sides}

    def take_turns(turn: Callable[[Timer], float]) -> None:
        for name, side in sides.items():
            if not isinstance(side, str) and name not in faults:
                try:
                    seconds[name].append(turn(side))
                except Exception as error:
                    faults[name] = agreement.failure(error)

    for _ in range(warm_ups):
        take_turns(lambda side: side(1))
    busy = other_programs()
    for _ in range(rounds):
        take_turns(take_turn)
    counted = {name: times[warm_ups:] for name, times in seconds.items() if name not in faults}
    return Result(**msgspec.structs.asdict(case), seconds=counted, faults=faults, busy=busy())


def other_programs() -> Callable[[], float]:
    """Returns a function for their share of our processors' time since now."""
    ours = os.sched_getaffinity(0)

    def seconds_of_others() -> float:
        times = [t for number, t in enumerate(psutil.cpu_times(percpu=True)) if number in ours]
        seconds = sum(t.user + t.nice + t.system + t.irq + t.softirq + t.steal for t in times)
        this = psutil.Process()
        for process in (this, *this.children(recursive=True)):  # A side may run in a child.
            with suppress(psutil.NoSuchProcess):
                t = process.cpu_times()
                seconds -= t.user + t.system + t.children_user + t.children_system
        return float(seconds) / len(ours)

    before, start = seconds_of_others(), time.perf_counter()

    def share() -> float:
        taken = seconds_of_others() - before - 2 * _CLOCK_TICK
        return round(min(max(taken / (time.perf_counter() - start), 0.0), 1.0), 3)

    return share


def machine_limits(threads: int) -> dict[str, float]:
    """Per second: the GB that a flat `a += b` moves, and the GFLOP of bare multiply-adds."""

    def best_of_five(run: Callable[[], Any]) -> float:
        return min(timeit.repeat(run, number=1, repeat=5))

    a, b = np.ones((2, threads, 25_000_000 // threads), np.float32)
    with ThreadPoolExecutor(threads) as pool:
        adding = best_of_five(lambda: list(pool.map(np.add, a, b, a)))
    multiplying = best_of_five(machine.multiply_adds)
    return {"GB": 3 * a.nbytes / adding / 1e9, "GFLOP": machine.multiply_adds() / multiplying / 1e9}
