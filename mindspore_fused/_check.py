"""`mindspore-fused check`: every op against float64, with proof of what it ran on."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from mindspore_fused._catalog import SAMPLES
from mindspore_fused._catalog._sample import FLOATS
from mindspore_fused._probes import is_accepted
from mindspore_fused._runtime import is_on_cpu, machine, use_backend, why_no_kernels
from mindspore_fused._runtime.backend import Backend
from mindspore_fused._runtime.choice import policy
from mindspore_fused.benchmark import timing, workloads
from mindspore_fused.benchmark.mindspore_sides import explanation
from mindspore_fused.benchmark.workloads import Workload


class Row(NamedTuple):
    name: str
    route: str  # "kernel", "vendor" or "fallback".
    fault: str | None


def _is_beyond_mindspore(workload: Workload) -> bool:
    return workload.forward.is_update and workload.dtype == "bfloat16" and is_on_cpu()


def _calls_of_op(backend: Backend | None, workload: Workload) -> Iterator[Row]:
    def launches() -> dict[str, int]:
        names = [kernel.name for kernel in workload.kernels]
        return {n: backend.launches(n) if backend and backend.has(n) else 0 for n in names}

    kind = "fallback" if policy() == "fallback" else "fused"
    with use_backend(timing.KINDS[kind]):
        chosen = explanation(workload).backend
    route = chosen if chosen in ("fallback", "vendor") else "kernel"
    contest = timing.Contest(workload, calls=1)
    for mode in reversed(timing.MODES):
        if route == "fallback" and mode == "compiled" and _is_beyond_mindspore(workload):
            print(f"{workload.name}, {mode}: skipped. On CPU MindSpore cannot assign bfloat16")
            continue
        before = launches()
        outcome = contest.checked_side(f"{kind} {mode}")
        fault = outcome if isinstance(outcome, str) else None
        idle = [name for name, count in launches().items() if count == before[name]]
        if route == "kernel" and idle:
            yield Row(f"{workload.name}, {mode}", "fallback", fault or f"{idle[0]} did not run")
        else:
            yield Row(f"{workload.name}, {mode}", route, fault)


def _variants_of_kernels(backend: Backend) -> Iterator[Row]:
    """These reach what no function of `ops` does, such as the scaling that LARS does for Adam."""
    for dtype in FLOATS:
        for name, samples in SAMPLES.items():
            taken = [v for v in samples.variants if is_accepted(backend.entry_points, v, dtype)]
            faults = filter(None, (backend.probe_device.fault(v, dtype) for v in taken))
            if taken:
                yield Row(f"{name}: {len(taken)} variants in {dtype}", "kernel", next(faults, None))


def _rows() -> Iterator[Row]:
    backend = machine.backend_in_use()
    for workload in workloads.CHECKS:
        yield from _calls_of_op(backend, workload)
    if backend:
        yield from _variants_of_kernels(backend)


def run() -> bool:
    """Prints a line for each check, and returns whether all is well."""
    if cause := why_no_kernels():
        print(f"Checking the fallback, and no kernel's variants, since {cause}")
    rows, width = [], max(len(f"{workload.name}, compiled") for workload in workloads.CHECKS)
    for row in _rows():
        rows.append(row)
        print(f"{row.name:{width}}  {row.route:9}{row.fault or 'ok'}", flush=True)
    passed = sum(row.fault is None for row in rows)
    on_kernels = sum(row.route == "kernel" for row in rows)
    print(f"{passed} of {len(rows)} match float64.", end=" ")
    print(f"{on_kernels} ran on kernels. Backend: {machine.describe()['backend']}")
    problems = machine.first_use_faults()
    if not on_kernels and policy() != "fallback":
        problems.append(
            f"No kernel ran: {cause or 'the backend refused every call'}. "
            "To check the fallback alone, set MINDSPORE_FUSED_BACKEND=fallback"
        )
    for problem in problems:
        print(problem)
    return passed == len(rows) and not problems
