import json
import sys

import numpy as np
import pytest

from mindspore_fused import cli
from mindspore_fused.benchmark import torch_side, workloads
from mindspore_fused.ops import _gelu
from tests.backends import ASCEND, BEST_CPU, CUDA
from tests.processes import run


def test_info():
    report = run(sys.executable, "-m", "mindspore_fused", "info").stdout
    for fact in (BEST_CPU.backend.name, "threads:", "GPU kernels:", "MINDSPORE_FUSED_ASCEND=1"):
        assert fact in report


@pytest.mark.parametrize(
    ("target", "refused"), [(BEST_CPU, 0), (CUDA, 0), (ASCEND, 5)], ids=["cpu", "cuda", "ascend"]
)
def test_check(target, refused, capsys):
    with target.selected():
        assert cli.main(["check"]) == 0
    total = len(workloads.CHECKS)
    assert f"{total} of {total} match float64. {total - refused} ran on" in capsys.readouterr().out


@pytest.fixture
def wrong_gelu(monkeypatch):
    monkeypatch.setattr(_gelu, "dispatch", lambda op, fallback, x, *_: x * 1)


def test_check_fails_on_a_wrong_result(wrong_gelu, monkeypatch, capsys):
    monkeypatch.setattr(workloads, "CHECKS", [workloads.Workload("gelu", (3, 5))])
    assert cli.main(["check"]) == 1
    assert "off by" in capsys.readouterr().out


def test_bench_does_not_time_a_wrong_result(wrong_gelu, capsys):
    options = ["--ops", "gelu", "--shapes", "64", "--modes", "eager", "--against", "stock"]
    assert cli.main(["bench", *options, "--rounds", "1"]) == 1
    assert "fails" in capsys.readouterr().out


def test_bench(tmp_path, capsys):
    report, chart = tmp_path / "report.json", tmp_path / "chart.png"
    options = ["--ops", "ema_update", "layer_norm", "--shapes", "4x64", "--rounds", "2"]
    assert cli.main(["bench", *options, "--json", str(report), "--plot", str(chart)]) == 0
    results = json.loads(report.read_text())["results"]
    assert [r["name"] for r in results] == [
        "ema_update 4x64",
        "layer_norm 4x64",
        "layer_norm 4x64 +backward",
    ]
    for result in results:
        assert np.shape(list(result["seconds"].values())) == (6 + torch_side.is_installed(), 2)
    assert chart.read_bytes().startswith(b"\x89PNG")
    assert "GB/s" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--json", "missing/report.json"], "folder that exists"),
        (["--plot", "chart.txt"], "--plot writes"),
        (["--ops", "attention", "--shapes", "4x4"], "cannot take the shape"),
        (["--load", __file__], "is not JSON"),
    ],
)
def test_bad_options(options, message, capsys):
    assert cli.main(["bench", *options]) == 2
    assert message in capsys.readouterr().err
