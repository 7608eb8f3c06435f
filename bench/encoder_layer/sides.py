"""Runs each side in a process of its own, so that none meets another's threads or settings."""

from __future__ import annotations

import importlib
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from case import Case, Step

_LEAST_SECONDS = 0.05  # Of one timing.


class Side(NamedTuple):
    name: str
    module: str
    function: str
    options: tuple[Any, ...] = ()
    is_narrow: bool = False


_step: Step


def _load(side: Side, case: Case, threads: int) -> list[np.ndarray]:
    global _step
    make = getattr(importlib.import_module(side.module), side.function)
    _step = make(case, threads, side.is_narrow, *side.options)
    return _step()


def _seconds_per_call() -> float:
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _LEAST_SECONDS or not calls:
        _step()
        calls += 1
    return elapsed / calls


class Process(ProcessPoolExecutor):
    def __init__(self) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))

    def first_results(self, side: Side, case: Case, threads: int) -> list[np.ndarray]:
        return self.submit(_load, side, case, threads).result()

    def seconds_per_call(self) -> float:
        return self.submit(_seconds_per_call).result()
