"""bench/cuda, against the emulator."""

import sys

import pytest

from mindspore_fused._probes import EDGES
from tests.builds import built
from tests.processes import run

pytest.importorskip("torch", reason="PyTorch 2.13 needs Python 3.10")


def test_checks_and_timing_run_without_mindspore(tmp_path):
    (tmp_path / "mindspore.py").write_text("raise ImportError")
    options = ["--emulated", "--library", built("msf_cuda_emulated"), "--steps", "edges", "speed"]
    report = run(sys.executable, "bench/cuda", *options, PYTHONPATH=str(tmp_path)).stdout
    assert f"{3 * len(EDGES)} of {3 * len(EDGES)} checks match" in report
    assert "| attention backward 1x1x8x128 bfloat16 causal |" in report
