"""`mindspore-fused check`: every op against float64, with proof of what it ran on."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from mindspore_fused._catalog import SAMPLES
from mindspore_fused._catalog._sample import FLOATS
from mindspore_fused._catalog._signature import Signature
from mindspore_fused._probes import is_accepted
from mindspore_fused._runtime import (
    has_bfloat16,
    has_cpu_kernels,
    is_on_cpu,
    machine,
    why_no_kernels,
)
from mindspore_fused._runtime.backend import Backend
from mindspore_fused._runtime.choice import policy
from mindspore_fused.benchmark import workloads
from mindspore_fused.benchmark.contest import MODES, Contest
from mindspore_fused.benchmark.workloads import Workload


class Row(NamedTuple):
    name: str
    route: str  # "kernel", "vendor" or "fallback".
    fault: str | None
    tries_a_graph: bool = False  # Whether it is a compiled call that our kernels should take.


def _why_beyond_mindspore(workload: Workload, route: str, mode: str) -> str | None:
    """Why MindSpore cannot run this check on this device, if it cannot."""
    if workload.dtype != "bfloat16":
        return None
    is_update = workload.forward.is_update
    if is_on_cpu() and is_update and route == "fallback" and mode == "compiled":
        return "On CPU MindSpore cannot assign bfloat16"
    if has_bfloat16():
        return None
    # A graph moves what the GPU lacks to the CPU, which has all of it but Assign.
    if route != "kernel" and (mode == "eager" or is_update):
        return "On a GPU MindSpore cannot cast or assign bfloat16, as the fallback must"
    results = [output for output in workload.forward.outputs.values() if output.like]
    if mode == "eager" and workload.backward and len(results) > 1:
        return "On a GPU MindSpore cannot make bfloat16 zeros, the gradient of an unused result"
    return None


def _kernels(workload: Workload) -> tuple[Signature, ...]:
    """Only a CPU has kernels for bfloat16 products. Elsewhere the plain ones get rounded inputs."""
    if has_cpu_kernels():
        return workload.kernels
    options = {name: value for name, value in workload.options.items() if name != "compute_dtype"}
    return replace(workload, options=options).kernels


def _calls_of_op(backend: Backend | None, workload: Workload) -> Iterator[Row]:
    def launches() -> dict[str, int]:
        names = [kernel.name for kernel in _kernels(workload)]
        return {n: backend.launches(n) if backend and backend.has(n) else 0 for n in names}

    contest = Contest(workload, calls=1)
    kinds = ["fallback"] if policy() == "fallback" else filter(contest.has, ["fused", "vendor"])
    outcomes = []  # Each holds its results' memory, in which the next would find the right values.
    for kind, mode in product(kinds, reversed(MODES)):
        name, route = f"{workload.name}, {mode}", contest.route(contest.policy(kind))
        if reason := _why_beyond_mindspore(workload, route, mode):
            print(f"{name}: skipped. {reason}")
            continue
        before = launches()
        outcomes.append(outcome := contest.checked_side(f"{kind} {mode}"))
        fault = outcome if isinstance(outcome, str) else None
        idle = [name for name, count in launches().items() if count == before[name]]
        tries_a_graph = route == "kernel" and mode == "compiled"
        if route == "kernel" and idle:
            route, fault = "fallback", fault or f"{idle[0]} did not run"
        yield Row(name, route, fault, tries_a_graph)


def _variants_of_kernels(backend: Backend) -> Iterator[Row]:
    """These reach what no function of `ops` does, such as the scaling that LARS does for Adam."""
    for dtype in FLOATS:
        for name, samples in SAMPLES.items():
            taken = [v for v in samples.variants if is_accepted(backend.entry_points, v, dtype)]
            faults = filter(None, (backend.probe_device.fault(v, dtype) for v in taken))
            if taken:
                yield Row(f"{name}: {len(taken)} variants in {dtype}", "kernel", next(faults, None))


def _rows(backend: Backend | None) -> Iterator[Row]:
    for workload in workloads.CHECKS:
        yield from _calls_of_op(backend, workload)
    if backend:
        yield from _variants_of_kernels(backend)


def run() -> bool:
    """Prints a line for each check, and returns whether all is well."""
    if cause := why_no_kernels():
        print(f"Checking the fallback, and no kernel's variants, since {cause}")
    rows, width = [], max(len(f"{workload.name}, compiled") for workload in workloads.CHECKS)
    backend = machine.backend_in_use()
    with backend.trying_graphs() if backend else nullcontext():
        for row in _rows(backend):
            rows.append(row)
            print(f"{row.name:{width}}  {row.route:9}{row.fault or 'ok'}", flush=True)
    if backend:
        backend.record_graphs({row.fault for row in rows if row.tries_a_graph} == {None})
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
    if backend and backend.why_no_graphs():
        problems.append("Compiled code will not take the kernels until all its kernel rows pass")
    for problem in problems:
        print(problem)
    return passed == len(rows) and not problems
