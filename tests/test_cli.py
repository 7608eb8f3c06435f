import re
import sys
from dataclasses import replace
from itertools import cycle

import mindspore as ms
import pytest

from mindspore_fused import _check, cli
from mindspore_fused._catalog._sample import FLOATS
from mindspore_fused._runtime import devices, dispatch, is_eager
from mindspore_fused._runtime.libraries import Unavailable
from mindspore_fused.benchmark import workloads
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


@pytest.fixture
def dtypes_in_turn(monkeypatch):
    """Each call in one dtype. The ops' own tests run every dtype on every backend."""
    calls = workloads.CHECKS[: len(workloads.CHECKS) // len(FLOATS)]
    checks = [replace(call, dtype=dtype) for call, dtype in zip(calls, cycle(FLOATS))]
    monkeypatch.setattr(workloads, "CHECKS", checks)


@pytest.mark.parametrize("target", [BEST_CPU, CUDA, ASCEND], ids=["cpu", "cuda", "ascend"])
def test_check(target, request, capsys):
    if target is not BEST_CPU:
        request.getfixturevalue("dtypes_in_turn")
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


@pytest.mark.without_queues
def test_check_of_the_fallback_alone(dtypes_in_turn, monkeypatch, capsys):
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
