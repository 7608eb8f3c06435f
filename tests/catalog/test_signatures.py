"""Holds the C++ side of each entry point to its signature."""

import inspect
import re

import numpy as np
import pytest

import mindspore_fused as msf
from mindspore_fused._catalog import OPS, SAMPLES, SIGNATURES
from mindspore_fused._probes import calls, is_accepted
from mindspore_fused.benchmark import workloads
from tests.backends import ASCEND, BACKENDS, BEST_CPU, CUDA
from tests.processes import ROOT, run
from tests.raw import InProcess, launch, recorded_calls


def exported(backend):
    symbols = run("nm", "--dynamic", "--defined-only", backend.path).stdout
    return set(re.findall(r" (\w+)Launches$", symbols, re.MULTILINE))


@pytest.mark.parametrize("target", [t for t in BACKENDS if t.is_native], ids=lambda t: t.name)
def test_no_entry_point_is_undeclared(target):
    assert set() < exported(target.backend) <= set(SIGNATURES)


def test_cpu_has_every_kernel(cpu_backend):
    assert exported(cpu_backend.backend) == set(SIGNATURES)


def test_accelerators_keep_their_kernels():
    """The suites skip a kernel that an accelerator lacks, so none may go missing unseen."""
    lines = (ROOT / "tests/released/entry_points.txt").read_text().splitlines()
    promised = {line.split()[0] for line in lines}
    assert exported(CUDA.backend) >= promised
    assert exported(ASCEND.backend) >= {k for k in promised if "AttentionBiasGrad" not in k}


def test_every_public_op_is_declared():
    functions = [name for name, _ in inspect.getmembers(msf.ops, inspect.isfunction)]
    assert sorted(OPS) == sorted(msf.ops.__all__) == functions


@pytest.mark.parametrize("op", OPS)
def test_every_op_is_checked_and_timed(op):
    for listed in (workloads.CHECKS, workloads.QUICK, workloads.STANDARD):
        assert op in {workload.op for workload in listed}


def test_unknown_op_is_no_workload():
    with pytest.raises(ValueError, match="no op named group_norm"):
        workloads.Workload("group_norm", (4, 4))


@pytest.mark.parametrize("name", SIGNATURES)
def test_names_and_order(name):
    """A bad argument is refused under the name that the signature has for its place."""
    entry_points, kernel = BEST_CPU.backend.entry_points, SIGNATURES[name]
    sample, args = next((s, args) for s, called, args in recorded_calls() if called is kernel)
    slots = kernel.flat_inputs(sample.length) + kernel.flat_outputs(sample.length)
    assert launch(entry_points, name, *args) == 0
    for i, slot in enumerate(slots):
        if slot.argument.role != "workspace":
            bad = np.zeros(np.shape(args[i]), np.complex64)
            assert launch(entry_points, name, *args[:i], bad, *args[i + 1 :]) == 1, slot.name
            in_cpp = entry_points.last_error().split()[0]
            assert in_cpp == slot.name, f"C++ reads {in_cpp} where the signature has {slot.name}"
    assert launch(entry_points, name, *args, args[-1]) == 1
    assert launch(entry_points, name, *args[:-1]) == 1


@pytest.mark.parametrize("name", SAMPLES)
def test_meanings_cover_the_results(name):
    """Only what a later kernel reads, and so checks, may go without a meaning."""
    device = InProcess(BEST_CPU.backend.entry_points)
    for sample in SAMPLES[name].variants:
        read = {argument for kernel in sample.kernels for argument in kernel.inputs}
        for call in calls(device, sample, "float32"):
            unchecked = set(call.results) - {slot for slot, _ in call.expected(sample.length)}
            assert all(s.name in read and not s.argument.is_updated for s in unchecked)


@pytest.mark.parametrize("target", [t for t in BACKENDS if t.is_native], ids=lambda t: t.name)
def test_backend_that_takes_a_call_has_its_gradient(target):
    for sample in [variant for samples in SAMPLES.values() for variant in samples.variants]:
        if is_accepted(target.backend.entry_points, sample, "float16"):
            assert all(target.backend.has(kernel.name) for kernel in sample.kernels)
