"""`mindspore-fused bench`, where it measures."""

import json
from dataclasses import replace

import numpy as np
import pytest

from mindspore_fused import cli
from mindspore_fused._catalog import OPS
from mindspore_fused._runtime import dispatch
from mindspore_fused.benchmark import isolation, timing, torch_side, workloads
from mindspore_fused.benchmark.selection import Selection, Size
from mindspore_fused.benchmark.workloads import Workload
from mindspore_fused.ops import _gelu
from tests.backends import BEST_CPU
from tests.benchmark.runs import rows


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(timing, "_PAUSE", 0)
    monkeypatch.setattr(timing, "_LONG_CALL", 0)


@pytest.fixture
def measured(tmp_path):
    def results(*options):
        path = tmp_path / "run.json"
        assert cli.main(["bench", *options, "--rounds", "1", "--json", str(path)]) == 0
        return json.loads(path.read_text())["results"]

    return results


def chosen(*shapes, ops=None, causal=False):
    selection = Selection(ops, list(map(Size.parse, shapes)), None, causal, None, None)
    return [workload for workload in selection.workloads(False) if not workload.backward]


def test_bench(tmp_path, capsys):
    report, chart = tmp_path / "report.json", tmp_path / "chart.png"
    options = ["--ops", "ema_update", "layer_norm", "--shapes", "4x64", "--rounds", "2"]
    before = BEST_CPU.backend.launches("EmaUpdate")
    assert cli.main(["bench", *options, "--json", str(report), "--plot", str(chart)]) == 0
    assert BEST_CPU.backend.launches("EmaUpdate") > before
    results = json.loads(report.read_text())["results"]
    assert [r["name"] for r in results] == [
        "ema_update 4x64",
        "layer_norm 4x64",
        "layer_norm 4x64 +backward",
    ]
    for result in results:
        assert np.shape(list(result["seconds"].values())) == (6 + torch_side.is_installed(), 2)
    assert chart.read_bytes().startswith(b"\x89PNG")
    printed = capsys.readouterr().out
    assert "GB/s" in printed
    assert cli.main(["bench", "--load", str(report)]) == 0
    assert capsys.readouterr().out == printed


def test_a_wrong_result_is_not_timed(monkeypatch, capsys):
    monkeypatch.setattr(_gelu, "dispatch", lambda *args: dispatch(*args) * 2)
    options = ["--ops", "gelu", "--shapes", "64", "--modes", "eager", "--against", "stock"]
    assert cli.main(["bench", *options, "--rounds", "1"]) == 1
    assert {row["fused eager"] for row in rows(capsys.readouterr().out)} == {"fails"}


@pytest.mark.without_queues
def test_rivals_compute_the_same(measured):
    """By rank, since each run starts a process for PyTorch."""
    shapes = ["8x8", "8x8x8", "1x8x8x8"]
    results = []
    for shape in shapes:
        ops = [name for name, op in OPS.items() if len(op.cases.quick[0].shape) == len(shape[::2])]
        options = ["--shapes", shape, "--causal", "--against", "stock", "pytorch"]
        results += measured("--ops", *ops, *options)
    assert {result["op"] for result in results} == set(OPS)
    assert not {result["name"]: result["faults"] for result in results if result["faults"]}


def test_decoding_and_grouped_heads(measured):
    shapes = ["1x4/2x1x20x8", "2x4/2x3x20x8", "1x4/1x5x8", "1x2x6x4x8"]
    options = ["--shapes", *shapes, "--causal", "--modes", "eager", "--against", "stock", "pytorch"]
    before = BEST_CPU.backend.library.DecodedParts()
    results = measured("--ops", "attention", *options)
    assert BEST_CPU.backend.library.DecodedParts() > before
    assert not [result["faults"] for result in results if result["faults"]]
    assert [result["name"] for result in results[::2]] == [
        "attention 1x4/2x1x20x8 causal=bottom_right",
        "attention 2x4/2x3x20x8 causal=bottom_right",
        "attention 1x4/1x5x8 causal",
        "attention 1x2x6x4x8 causal=top_left",
    ]
    # It reads two heads of keys, and two of values.
    assert results[0]["work"] == {"amount": pytest.approx(2 * 2 * 20 * 8 * 4e-9), "unit": "GB"}


def test_grouped_heads_have_fewer_keys():
    (workload,) = chosen("2x6/3x1x20x8")
    assert [tensor.shape for tensor in workload.inputs(0)] == [(2, 6, 1, 8), *[(2, 3, 20, 8)] * 2]


def test_a_true_zero_is_no_fault(measured):
    """With one key, the gradients of the query and the key are zero."""
    results = measured("--ops", "attention", "--shapes", "1x9x1x64", "--against", "pytorch")
    assert [result["faults"] for result in results] == [{}, {}]


def test_a_true_zero_is_still_checked():
    workload = Workload("attention", (1, 9, 1, 64), backward=True)
    expected = workload.expected(workload.inputs(0), 1)
    out, dquery, *rest = expected
    assert not dquery.any()
    assert workload.fault([out, dquery + 1e-6, *rest], expected) is None
    assert workload.fault([out, dquery + 1e-2, *rest], expected).startswith("off by")


def test_no_result_of_check_passes_for_zero():
    for workload in [w for w in workloads.CHECKS if w.dtype == "float32" and not w.options]:
        expected = workload.expected(workload.inputs(0), 1)
        for i, array in enumerate(expected):
            assert workload.fault([*expected[:i], array * 1.001, *expected[i + 1 :]], expected)


@pytest.mark.parametrize(
    ("shape", "some", "none"),
    [
        ("8x64", {"gelu", "cross_entropy", "ema_update"}, {"attention", "dense"}),
        ("4096x768", {"gelu", "cross_entropy"}, {"ema_update"}),
        ("4x8x16", {"gelu", "dense"}, {"attention", "cross_entropy"}),
        ("1x2x8x16", {"attention", "rotary_position_embedding"}, {"dense"}),
        ("1x2x8x7", {"attention"}, {"rotary_position_embedding"}),
        ("1x4/2x8x16", {"attention"}, set(OPS) - {"attention"}),
    ],
)
def test_shapes_alone_choose_the_ops_that_fit(shape, some, none):
    ops = {workload.op for workload in chosen(shape)}
    assert ops >= some
    assert not ops & none


def test_a_long_list_is_left_out_aloud_unless_asked_for(capsys):
    chosen("4096x768")
    assert "ema_update" in capsys.readouterr().err
    assert len(chosen("4096x768", ops=["ema_update"])) == 1


def test_each_op_takes_the_shapes_that_fit_it():
    found = chosen("1x2x8x16", "4X8x16", "4x8x16", ops=["attention", "dense"])
    assert [workload.name for workload in found] == ["attention 1x2x8x16", "dense 4x8x16"]


def test_a_large_workload_gets_a_process(measured, monkeypatch):
    monkeypatch.setattr(isolation, "_LARGE", 100)
    before = BEST_CPU.backend.launches("GlobalNorm")
    options = "--ops global_norm --shapes 2x64 --modes eager --against pytorch"
    (result,) = measured(*options.split())
    assert BEST_CPU.backend.launches("GlobalNorm") == before
    assert list(result["seconds"]) == ["fused eager", *["pytorch"] * torch_side.is_installed()]


def test_a_killed_process_costs_only_its_row(monkeypatch, tmp_path, capsys):
    (tmp_path / "sitecustomize.py").write_text("import os; os.kill(os.getpid(), 9)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(isolation, "_LARGE", 100)
    options = "--ops global_norm --shapes 2x64 2x8 --modes eager --against stock --rounds 1"
    assert cli.main(["bench", *options.split()]) == 1
    text = capsys.readouterr().out
    assert [row["fused eager"] == "fails" for row in rows(text)] == [True, False]
    assert "was killed" in text


def test_op_without_rivals(monkeypatch, capsys):
    monkeypatch.setitem(OPS, "gelu", replace(OPS["gelu"], stock=None, pytorch=None))
    assert cli.main(["bench", "--ops", "gelu", "--shapes", "8", "--rounds", "1"]) == 0
    assert "fails" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--json missing/report.json", "folder that exists"),
        ("--plot chart.txt", "not as chart.txt"),
        ("--ops attention --shapes 4x4", "cannot take the shape 4x4: it needs BATCHxHEADS"),
        ("--ops attention gelu --shapes 4x4", "attention cannot take"),
        ("--ops dense --shapes 4x4x4 4x4", "dense cannot take the shape 4x4:"),
        ("--ops gelu --shapes 1x4/2x8x8", "1x4/2x8x8: only attention has key heads"),
        ("--shapes 1x4/3x8x8", "key heads must divide"),
        ("--shapes 1x1x1x1x1x1x1x1x1", "no op takes a shape of 9 axes"),
        ("--fail-below 0.9", "add --load OLD --load NEW"),
    ],
)
def test_bad_options(options, message, capsys):
    assert cli.main(["bench", *options.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    ["--shapes 4x0", "--shapes 4/2x8", "--shapes 4x", "--fail-below 0", "--fail-below nan"],
)
def test_bad_values(options, capsys):
    with pytest.raises(SystemExit):
        cli.main(["bench", *options.split()])
    assert options.split()[1] in capsys.readouterr().err
