"""bench/cuda, against the emulator."""

import sys

import pytest

from mindspore_fused._catalog import SAMPLES
from mindspore_fused._catalog._sample import FLOATS
from mindspore_fused._probes import is_accepted
from mindspore_fused.benchmark import workloads
from tests.backends import CUDA
from tests.builds import built
from tests.processes import run

pytest.importorskip("torch", reason="PyTorch 2.13 needs Python 3.10")


def test_checks_and_timing_run_without_mindspore(tmp_path):
    (tmp_path / "mindspore.py").write_text("raise ImportError")
    options = ["--emulated", "--library", built("msf_cuda_emulated"), "--steps", "edges", "speed"]
    report = run(sys.executable, "bench/cuda", *options, PYTHONPATH=str(tmp_path)).stdout
    samples = [sample for op in SAMPLES.values() for sample in (*op.variants, *op.edges)]
    total = sum(is_accepted(CUDA.backend.entry_points, s, d) for s in samples for d in FLOATS)
    assert f"{total} of {total} checks match" in report
    assert "| attention 1x8x8x8 causal bfloat16, backward alone |" in report
    for workload in workloads.declared("on_gpu"):
        assert (f"| {workload.op} " in report) == CUDA.backend.has(workload.forward.name)
