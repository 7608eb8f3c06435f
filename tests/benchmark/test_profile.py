"""`profile`. Counts and sums are exact, and a time is bounded only from below."""

import pkgutil
import tempfile
import time
from dataclasses import replace

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

import mindspore_fused as msf
from mindspore_fused._runtime import devices, timeline
from mindspore_fused._runtime.timeline import Span, Timeline
from mindspore_fused.benchmark import profile, timing
from mindspore_fused.benchmark._profile import Profile, Row, _report
from mindspore_fused.benchmark._replacements import REPLACEMENTS
from tests.backends import BEST_CPU
from tests.benchmark.runs import rows
from tests.numeric import tensor
from tests.processes import python

X = tensor(np.random.default_rng(0).normal(size=(4, 8)))


class Block(nn.Cell):
    def __init__(self, layers):
        super().__init__()
        self.dense, self.norm, self.gelu = layers.Dense(8, 8), layers.LayerNorm((8,)), layers.GELU()

    def construct(self, x):
        return self.gelu(self.norm(self.dense(x))).sum()


def training_step(layers, wrap=lambda optimizer: optimizer):
    block = Block(layers)
    return nn.TrainOneStepCell(block, wrap(nn.Momentum(block.trainable_params(), 0.01, 0.9)))


def calls(report, is_fused):
    return {row.name: row.calls for row in report.rows if row.is_fused == is_fused}


def assert_adds_up(report):
    times = [row.milliseconds for row in report.rows]
    assert times == sorted(times, reverse=True)
    assert min([*times, report.outside_milliseconds]) >= 0
    assert sum(times) + report.outside_milliseconds == pytest.approx(report.milliseconds)
    for row in report.rows:
        assert row.share == pytest.approx(row.milliseconds / report.milliseconds)


def test_stock_step_gets_replacements(mode):
    report = profile(training_step(nn), X)
    assert_adds_up(report)
    assert not calls(report, is_fused=True)
    found = {row.name: (row.calls, row.replacement) for row in report.rows}
    assert found["LayerNorm"] == found["LayerNormGrad"] == (1, "msf.nn.LayerNorm")
    assert found["GeLU"] == found["GeLUGrad"] == (1, "msf.nn.GELU")
    assert found["BiasAddGrad"] == (1, "msf.nn.Dense")
    assert found["ApplyMomentum"] == (4, "msf.nn.FusedOptimizer")
    assert found["AssignAdd"] == (1, None)


def test_fused_step_shows_its_kernels(mode):
    kernels = ["Dense", "DenseWeightGrad", "DenseBiasGrad", "LayerNorm", "AffineLayerNormGrad"]
    kernels += ["Gelu", "GeluGrad", "MomentumStep"]
    with BEST_CPU.running(*kernels):
        report = profile(training_step(msf.nn, msf.nn.FusedOptimizer), X)
    assert_adds_up(report)
    assert calls(report, is_fused=True).items() >= dict.fromkeys(kernels, 1).items()
    assert "Custom" not in str(report)
    assert all(row.milliseconds > 0 and not row.replacement for row in report.rows if row.is_fused)


def test_stock_op_and_kernel_of_one_name_stay_apart(compiled):
    stock = nn.LayerNorm((8,))

    def both(x):
        return msf.ops.layer_norm(stock(msf.ops.layer_norm(x, (8,))), (8,))

    with BEST_CPU.running("LayerNorm"):
        report = profile(compiled(both), X)
    assert calls(report, is_fused=True) == {"LayerNorm": 2}
    assert calls(report, is_fused=False) == {"LayerNorm": 1}


def test_eager_gradient_of_compiled_code_and_direct_calls_mix():
    @ms.jit
    def inner(x):
        return msf.ops.swiglu(msf.ops.gelu(x))

    with BEST_CPU.running("GeluGrad", "SwigluGrad"):
        report = profile(ms.grad(lambda x: msf.ops.gelu(inner(x))), X)
    assert calls(report, is_fused=True) == {"Gelu": 2, "GeluGrad": 2, "Swiglu": 1, "SwigluGrad": 1}


def test_eager_call_through_the_queue_has_its_name():
    with BEST_CPU.running("GlobalNorm"):
        report = profile(ms.grad(lambda x: msf.ops.global_norm((x, x))), X)
    assert calls(report, is_fused=True) == {"GlobalNorm": 1}


def test_dynamic_shapes():
    class Dynamic(nn.Cell):
        @ms.jit
        def construct(self, x):
            return msf.ops.layer_norm(msf.ops.gelu(x), (8,))

    cell = Dynamic()
    cell.set_inputs(ms.Tensor(shape=[None, 8], dtype=ms.float32))
    with BEST_CPU.running("Gelu", "LayerNorm"):
        assert calls(profile(cell, X), is_fused=True) == {"Gelu": 1, "LayerNorm": 1}


def test_fallback_shows_as_stock_ops():
    with msf.use_backend("fallback"):
        report = profile(msf.ops.gelu, X)
    assert report.rows
    assert not calls(report, is_fused=True)


def test_compiled_code_keeps_its_kernels_under_another_choice():
    @ms.jit
    def gelu(x):
        return msf.ops.gelu(x)

    with BEST_CPU.running("Gelu"):
        gelu(X).asnumpy()
        with msf.use_backend("fallback"):
            assert calls(profile(gelu, X), is_fused=True) == {"Gelu": 1}


def test_only_the_third_call_counts():
    made = []

    def growing():
        made.append(None)
        return [ops.exp(X) for _ in made]

    assert calls(profile(growing), is_fused=False) == {"Exp": 3}
    assert len(made) == 3
    assert calls(profile(ops.sin, X), is_fused=False) == {"Sin": 1}


def test_python_is_outside_any_op():
    report = profile(time.sleep, 0.01)
    assert report.rows == ()
    assert report.outside_milliseconds == report.milliseconds >= 9


def test_profiler_has_our_clock():
    with timeline.reserved():
        recorded = timeline.of(lambda: ops.exp(X))
    (span,) = recorded.stock
    assert recorded.start <= span.start <= span.end <= recorded.end


def test_overlap_is_shared_and_the_ends_are_cut():
    spans = [("Early", -5, 1), ("Long", 2, 8), ("Short", 4, 6), ("Late", 9, 20), ("Empty", 3, 3)]
    queued = [Span(name, start * 10**6, end * 10**6) for name, start, end in spans]
    report = _report(Timeline(0, 10**7, [], queued))
    found = {row.name: row.milliseconds for row in report.rows}
    assert found == {"Long": 5, "Early": 1, "Short": 1, "Late": 1, "Empty": 0}
    assert report.outside_milliseconds == 2


def test_kernels_with_the_same_inputs_are_told_apart(compiled):
    kernels = ["DenseInputGrad", "DenseWeightGrad"]
    with BEST_CPU.running(*kernels):
        report = profile(compiled(ms.grad(msf.ops.dense, (0, 1))), X, X)
    assert calls(report, is_fused=True).items() >= dict.fromkeys(kernels, 1).items()
    assert "Custom" not in calls(report, is_fused=False)


def test_other_custom_ops_are_not_taken_for_ours(compiled):
    def slow(values):
        time.sleep(0.01)
        return values

    theirs = ops.Custom(slow, lambda shape: shape, lambda dtype: dtype, "pyfunc")

    def both(x):
        return theirs(x), msf.ops.gelu(x)

    with BEST_CPU.running("Gelu"):
        report = profile(compiled(both), X)
    assert (calls(report, True), calls(report, False)) == ({"Gelu": 1}, {"Custom": 1})


def test_each_kernel_takes_the_place_of_one_custom_op():
    theirs, exp = Span("Custom", 0, 9), Span("Exp", 2, 9)
    wrappers = [Span("Default/Custom-op1", 1, 5), Span("Custom", 2, 8)]
    ours = [Span("Gelu", 3, 4), Span("Gelu", 3, 7)]
    assert timeline.without_wrappers([theirs, *wrappers, exp], ours) == [theirs, exp]


def test_replacements_are_public():
    for name, _ in REPLACEMENTS.values():
        module, _, member = name.replace("msf", "mindspore_fused").rpartition(".")
        assert member in pkgutil.resolve_name(module).__all__


def test_table():
    given = (
        Row("[bold]:smile:[/]", False, 2, 5.0, 0.5, "msf.nn.Dense", "in a dense layer"),
        Row("Gelu", True, 1, 3.0, 0.3, None, None),
    )
    lines = str(Profile(given, 10.0, 2.0)).splitlines()
    assert [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:6]] == [
        ["[bold]:smile:[/]", "2", "5.00", "50.0%", "msf.nn.Dense, if in a dense layer"],
        ["Gelu", "1", "3.00", "30.0%", "(is fused)"],
        ["Outside any op", "", "2.00", "20.0%", ""],
        ["Whole call", "3", "10.00", "100.0%", ""],
    ]


def test_cheap_ops_share_a_row_and_get_no_advice():
    cheap = [Row(f"Op{i}", False, 2, 0.1, 0.001, "msf.nn.Dense", None) for i in range(30)]
    ours, costly = Row("Gelu", True, 1, 0.01, 0.0001, None, None), replace(cheap[0], share=0.5)
    text = str(Profile((*cheap, ours), 100.0, 2.0))
    assert [(row["Op"], row["Calls"]) for row in rows(text)[14:17]] == [
        ("Op14", "2"),
        ("Gelu", "1"),
        ("Other ops", "30"),
    ]
    assert "msf.fuse" not in text
    assert "msf.fuse" in str(Profile((costly,), 100.0, 2.0))


@pytest.mark.parametrize("share", [0.0, 0.5])
def test_a_busy_machine_is_named(share, monkeypatch):
    monkeypatch.setattr(timing, "other_programs", lambda: lambda: share)
    assert ("Warning, busy" in str(profile(ops.sin, X))) == bool(share)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("failing_call", [1, 3])
def test_error_leaves_nothing(error, failing_call, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    made = []

    def failing():
        made.append(ops.exp(X))
        if len(made) == failing_call:
            raise error("mine")

    with pytest.raises(error, match="mine"):
        profile(failing)
    assert calls(profile(ops.sin, X), is_fused=False) == {"Sin": 1}
    assert not list(tmp_path.iterdir())


def test_bad_input(monkeypatch):
    with pytest.raises(TypeError, match="must be callable, not Tensor"):
        profile(ops.exp(X))
    with pytest.raises(TypeError, match="generator"):
        profile(lambda: (yield))
    with pytest.raises(RuntimeError, match="another profile is under way"):
        profile(profile, ops.exp, X)
    monkeypatch.setattr(devices, "current_device", lambda: "Ascend")
    with pytest.raises(NotImplementedError, match="the device is Ascend"):
        profile(ops.exp, X)


def test_blocking_launches_leave_no_files_and_no_log(tmp_path):
    code = """
        ms.runtime.launch_blocking()
        gradient = ms.grad(lambda x: msf.ops.gelu(ms.ops.exp(x)))
        report = msf.benchmark.profile(gradient, x)
        assert {"Exp", "Gelu", "GeluGrad"} <= {row.name for row in report.rows}
        assert not msf.benchmark.profile(int).rows
    """
    done = python(code, cwd=tmp_path, TMPDIR=str(tmp_path))
    assert (done.stdout, done.stderr, list(tmp_path.iterdir())) == ("", "", [])


def test_mindspores_own_profiler_is_left_alone(tmp_path):
    code = """
        import pathlib, pytest
        def names():
            return [row.name for row in msf.benchmark.profile(ms.ops.sin, x).rows]
        assert names() == ["Sin"]
        with ms.profiler.profile(activities=[ms.profiler.ProfilerActivity.CPU]):
            ms.ops.exp(x)
            with pytest.raises(RuntimeError, match="profiler is in use"):
                names()
        (theirs,) = pathlib.Path().rglob("cpu_op_execute_timestamp_*")
        assert [line.split(";")[0] for line in theirs.read_text().splitlines()] == ["Exp"]
        assert names() == ["Sin"]
    """
    python(code, cwd=tmp_path)
