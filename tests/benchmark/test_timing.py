"""The method, on clocks that the tests control."""

import os
from types import SimpleNamespace

import mindspore as ms
import numpy as np
import psutil
import pytest

from mindspore_fused.benchmark import timing
from mindspore_fused.benchmark.results import Case

CASE = Case("case", "", (), "float32", False, {}, None)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(timing, "time", clock)
    return clock


def test_sides_alternate_and_short_calls_are_repeated(clock):
    calls = []

    def side(name, seconds):
        return timing.timer(lambda: (calls.append(name), clock.sleep(seconds)))

    sides = {"short": side("s", 0.003), "broken": "why", "long": side("l", 2)}
    result = timing.measure(CASE, sides, rounds=2)
    assert "".join(calls) == "ssssssl" * 2
    assert result.seconds == {"short": pytest.approx([0.003] * 2), "long": pytest.approx([2] * 2)}
    assert result.faults == {"broken": "why"}


def test_a_timing_holds_what_was_queued_in_it_and_nothing_before(clock):
    def slow(x):
        clock.sleep(1)
        return x

    op = ms.ops.Custom(slow, lambda shape: shape, lambda dtype: dtype, "pyfunc")
    x = ms.Tensor(np.ones(2, np.float32))
    op(x)
    assert timing.timer(lambda: op(x))(3) == 1


@pytest.mark.parametrize(
    ("ours", "childs", "others", "stolen", "busy"),
    [(1, 0, 0, 0, 0), (0.3, 0.7, 0, 0, 0), (0.5, 0, 0.5, 0, 0.5), (0.7, 0, 0, 0.3, 0.3)],
)
def test_only_other_programs_make_a_machine_busy(
    clock, monkeypatch, ours, childs, others, stolen, busy
):
    def cpu_times(percpu):
        unused = dict.fromkeys(("nice", "system", "irq", "softirq"), 0)
        allowed = SimpleNamespace(
            user=(ours + childs + others) * clock.now, steal=stolen * clock.now, **unused
        )
        return [allowed, SimpleNamespace(user=clock.now, steal=0, **unused), allowed]

    def process(share, *children):
        unused = dict.fromkeys(("system", "children_user", "children_system"), 0)
        return SimpleNamespace(
            cpu_times=lambda: SimpleNamespace(user=2 * share * clock.now, **unused),
            children=lambda recursive: children,
        )

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 2})
    monkeypatch.setattr(psutil, "cpu_times", cpu_times)
    monkeypatch.setattr(psutil, "Process", lambda: process(ours, process(childs)))
    result = timing.measure(CASE, {"side": timing.timer(lambda: clock.sleep(10))}, rounds=3)
    assert result.busy == pytest.approx(busy, abs=0.01)
    assert result.doubts() == ["busy"] * bool(busy)
