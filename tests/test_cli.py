import json
import re
import sys
from dataclasses import replace

import mindspore as ms
import numpy as np
import pytest

from mindspore_fused import _check, cli
from mindspore_fused._catalog import OPS
from mindspore_fused._runtime import devices, dispatch, is_eager
from mindspore_fused._runtime.libraries import Unavailable
from mindspore_fused.benchmark import torch_side, workloads
from mindspore_fused.ops import _gelu
from tests.backends import ASCEND, BEST_CPU, CUDA
from tests.processes import run


def test_info():
    report = run(sys.executable, "-m", "mindspore_fused", "info").stdout
    for fact in (BEST_CPU.backend.name, "threads:", "GPU kernels:", "MINDSPORE_FUSED_ASCEND=1"):
        assert fact in report


def rows_of(report):
    """The route of each line that passed."""
    return dict(re.findall(r"^(.*?) *(kernel|vendor|fallback) +ok$", report, re.MULTILINE))


@pytest.mark.parametrize("target", [BEST_CPU, CUDA, ASCEND], ids=["cpu", "cuda", "ascend"])
def test_check(target, capsys):
    with target.selected():
        assert cli.main(["check"]) == 0
    report = capsys.readouterr().out
    rows = rows_of(report)
    for workload in workloads.CHECKS:
        if workload.op == "attention":
            is_promised = target.has_attention(getattr(ms, workload.dtype), workload.shape[-1])
        else:
            is_promised = target.backend.has(workload.forward.name)
        otherwise = "vendor" if workload.op in ("dense", "linear_cross_entropy") else "fallback"
        assert rows[f"{workload.name}, eager"] == ("kernel" if is_promised else otherwise)
        assert not is_promised or rows[f"{workload.name}, compiled"] == "kernel"
    on_kernels = list(rows.values()).count("kernel")
    assert f"{len(rows)} of {len(rows)} match float64. {on_kernels} ran on" in report
    assert rows["lars: 8 variants in float16"] == "kernel"


@pytest.fixture
def few_checks(monkeypatch):
    monkeypatch.setattr(workloads, "CHECKS", [workloads.Workload("gelu", (3, 5), backward=True)])
    monkeypatch.setattr(_check, "SAMPLES", {})


@pytest.mark.filterwarnings("ignore:mindspore_fused runs on")
def test_check_fails_without_kernels(few_checks, monkeypatch, capsys):
    monkeypatch.setattr(devices, "loaded", {"CPU": Unavailable("the library is missing")})
    assert cli.main(["check"]) == 1
    first, *_, last = capsys.readouterr().out.splitlines()
    assert first.endswith("since the library is missing")
    assert last.startswith("No kernel ran: the library is missing")


def test_check_of_the_fallback_alone(monkeypatch, capsys):
    monkeypatch.setenv("MINDSPORE_FUSED_BACKEND", "fallback")
    before = BEST_CPU.backend.launches("Gelu")
    assert cli.main(["check"]) == 0
    assert set(rows_of(capsys.readouterr().out).values()) == {"fallback"}
    assert BEST_CPU.backend.launches("Gelu") == before


@pytest.mark.parametrize(
    ("is_right", "fault"), [(True, "Gelu did not run"), (False, "off by")], ids=["idle", "wrong"]
)
def test_check_sees_a_fault_of_compiled_calls_alone(
    few_checks, monkeypatch, capsys, is_right, fault
):
    def faulty_in_a_graph(op, fallback, x, *rest):
        if is_eager():
            return dispatch(op, fallback, x, *rest)
        return fallback(x, *rest) if is_right else dispatch(op, fallback, x, *rest) * 2

    monkeypatch.setattr(_gelu, "dispatch", faulty_in_a_graph)
    assert cli.main(["check"]) == 1
    eager, compiled, *_ = capsys.readouterr().out.splitlines()
    assert eager.endswith(" ok")
    assert fault in compiled


@pytest.fixture
def wrong_gelu(monkeypatch):
    monkeypatch.setattr(_gelu, "dispatch", lambda *args: dispatch(*args) * 2)


def test_check_fails_on_a_wrong_result(wrong_gelu, few_checks, capsys):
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


@pytest.mark.parametrize("op", OPS)
def test_rivals_compute_the_same(op, tmp_path):
    shape = "x".join(str(min(size, 8)) for size in OPS[op].cases.quick[0].shape)
    options = ["--ops", op, "--shapes", shape, "--causal", "--against", "stock", "pytorch"]
    assert cli.main(["bench", *options, "--rounds", "1", "--json", str(tmp_path / "r.json")]) == 0
    results = json.loads((tmp_path / "r.json").read_text())["results"]
    assert {len(result["faults"]) for result in results} == {0}


def test_op_without_rivals(monkeypatch, capsys):
    monkeypatch.setitem(OPS, "gelu", replace(OPS["gelu"], stock=None, pytorch=None))
    assert cli.main(["bench", "--ops", "gelu", "--shapes", "8", "--rounds", "1"]) == 0
    assert "fails" not in capsys.readouterr().out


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
