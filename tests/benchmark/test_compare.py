import copy
import itertools
import math
from dataclasses import make_dataclass
from functools import partial

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

import mindspore_fused as msf
from mindspore_fused import cli
from mindspore_fused.benchmark import timing
from tests.backends import BEST_CPU
from tests.benchmark.runs import rows, texts
from tests.numeric import tensor
from tests.processes import run

compare = partial(msf.benchmark.compare, rounds=1)
VALUES = np.random.default_rng(0).standard_normal((4, 8), np.float32)


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(timing, "_PAUSE", 0)
    monkeypatch.setattr(timing, "_LONG_CALL", 0)


@pytest.fixture
def x():
    return tensor(VALUES)


def fault(first, second, *args, **options):
    (result,) = compare({"first": first, "second": second}, *args, **options).results
    assert ("second" in result.seconds) != ("second" in result.faults)
    return result.faults.get("second")


def doubling(bprop=None):
    def double(values):
        return 2 * values

    return ops.Custom(double, lambda shape: shape, lambda dtype: dtype, "pyfunc", bprop=bprop)


def double(x):
    return x * 2


def test_report(x, tmp_path, capsys):
    with BEST_CPU.running("Gelu"):
        report = msf.benchmark.compare({"stock": ops.gelu, "mine": msf.ops.gelu}, x, name="gelu")
    (result,) = report.results
    assert [len(times) for times in result.seconds.values()] == [timing.ROUNDS] * 2
    stock, mine = map(np.median, result.seconds.values())
    (row,) = rows(str(report))
    assert row["workload"] == "gelu 4x8"
    assert float(row["mine over stock"][:-1]) == pytest.approx(stock / mine, abs=0.0051)

    report.save(str(tmp_path / "run.json"))
    report.plot(tmp_path / "ours.svg")
    options = ["--load", str(tmp_path / "run.json"), "--plot", str(tmp_path / "command.svg")]
    assert cli.main(["bench", *options]) == 0
    assert capsys.readouterr().out == f"{report}\n"
    assert texts(tmp_path / "ours.svg") == texts(tmp_path / "command.svg")


def test_reports_add_up_to_a_sweep(tmp_path):
    sides, fixed = {"a": ops.matmul, "b": ops.MatMul()}, tensor(np.ones((9, 8)))
    report = sum(compare(sides, fixed, tensor(np.ones((8, size)))) for size in (2, 4))
    assert [row["workload"] for row in rows(str(report))] == ["9x8, 8x2", "9x8, 8x4"]
    report.plot(tmp_path / "chart.svg")
    assert {"a", "b", "8x2 *", "8x4 *"} <= set(texts(tmp_path / "chart.svg"))


def test_the_name_describes_the_arguments(x):
    args = x.astype(ms.float16), [x[0], x[1]], 0.5, "tanh", None, (8,)
    (result,) = compare({"only": lambda *_: None}, *args).results
    assert result.name == "4x8, 2 tensors of 16 values, 0.5, tanh, (8,) float16"
    assert (result.shape, result.dtype) == ((4, 8), "float16")


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (lambda x: x * 2.00001, None),
        (lambda x: (x * 2.04).astype(ms.bfloat16), "the tolerance is 0.0001"),
        (lambda x: x.asnumpy() * 2, None),
        (lambda x: x * 2.002, "result is off by 1.0e-03, and the tolerance is 0.0001"),
        (lambda x: x * math.nan, "off by an infinity or a NaN"),
        (lambda x: (x * 2)[None], "has the shape (1, 4, 8), not (4, 8)"),
        (lambda x: (x * 2, x), "returns result[0], result[1], where the first side returns result"),
        (lambda x: None, "returns nothing"),
        (lambda x: {}["key"], "failed: 'key'"),
        (lambda x: ops.matmul(x, x), "failed: "),
    ],
)
def test_results_are_checked_against_the_first(x, second, message):
    found = fault(double, second, x)
    assert found is None if message is None else message in found


def test_a_late_error_is_its_own_sides(x):
    def late(x):
        ops.gather(x, ms.Tensor([99]), 0)
        return x * 2

    (result,) = compare({"a": double, "late": late, "c": double}, x).results
    assert (list(result.seconds), list(result.faults)) == (["a", "c"], ["late"])


def test_a_side_that_raises_while_it_is_timed(x):
    calls = itertools.count()

    def tiring(x):
        assert next(calls) < 6, "tired"
        return x * 2

    assert "failed: tired" in fault(double, tiring, x, rounds=5)


@pytest.fixture(scope="module")
def squaring(tmp_path_factory):
    """Makes a Custom op that leaves its last values unwritten."""
    folder = tmp_path_factory.mktemp("kernels")
    (folder / "square.cpp").write_text("""
        #include <cstdint>
        #define SQUARE(unwritten) \\
          extern "C" int Square##unwritten(int, float** data, int*, int64_t** shapes) { \\
            for (int i = 0; i < shapes[0][0] * shapes[0][1] - unwritten; ++i) \\
              data[1][i] = data[0][i] * data[0][i]; \\
            return 0; \\
          }
        SQUARE(0) SQUARE(3)
    """)
    run("c++", "-shared", "-fPIC", "square.cpp", "-o", "square.so", cwd=folder)
    path = folder / "square.so"
    return lambda unwritten: ops.Custom(
        f"{path}:Square{unwritten}", lambda s: s, lambda d: d, "aot"
    )


def test_a_kernel_gets_no_credit_for_what_its_memory_held(squaring, x):
    sides = {"stock": ops.square, "whole": squaring(0), "part": squaring(3)}
    earlier = [ops.square(x) for _ in range(20)]
    assert earlier[-1].asnumpy().all()
    del earlier  # The pool is now full of right results.
    (result,) = compare(sides, x).results
    assert (list(result.seconds), list(result.faults)) == (["stock", "whole"], ["part"])


def test_16_bits_get_the_tolerance_of_the_first_side(x):
    narrow = x.astype(ms.float16)
    report = compare({"a": double, "b": lambda x: x.astype(ms.float32) * 2.002}, narrow)
    assert not report.results[0].faults
    assert "Note on 4x8 float16, b: result is float32, where the first side's is" in str(report)


@pytest.mark.parametrize("stock", [nn.SGD, nn.Adam, nn.AdamWeightDecay])
def test_optimizers_are_checked_by_their_weights(x, stock):
    def optimizer(rate):
        return stock([ms.Parameter(tensor(VALUES), name) for name in "ab"], learning_rate=rate)

    assert fault(optimizer(0.1), msf.nn.FusedOptimizer(optimizer(0.1)), (x, x)) is None
    wrong = msf.nn.FusedOptimizer(optimizer(0.2))
    assert "the weight a after the call is off" in fault(optimizer(0.1), wrong, (x, x))


def test_a_step_that_hides_its_weights_is_checked_by_its_second_loss(x):
    model = nn.WithLossCell(nn.Dense(8, 8), nn.MSELoss())

    def step(rate):
        own = copy.deepcopy(model)
        cell = nn.TrainOneStepCell(own, nn.SGD(own.trainable_params(), rate))
        return lambda x: cell(x, x)

    assert fault(step(0.1), step(0.1), x) is None
    assert "result of the second call is off" in fault(step(0.1), step(0.0), x)


def test_pytorch_sides():
    torch = pytest.importorskip("torch")
    ones, layer = torch.ones(4), torch.nn.Linear(4, 4).bfloat16()
    assert fault(lambda t: t.add_(1), lambda t: t.add_(1), ones) is None
    assert ones.tolist() == [1] * 4
    assert fault(layer, layer, ones.bfloat16()) is None
    assert fault(layer, lambda t: layer(t) * 2, ones.bfloat16())


def test_tolerance(x):
    assert fault(double, lambda x: x * 2.002, x, tolerance=1e-2) is None
    assert fault(double, lambda x: x * 2.00001, x, tolerance=0)
    assert fault(lambda: None, lambda: 1, tolerance=math.inf) is None


def test_nested_results_and_whole_numbers(x):
    def returning(count):
        return lambda x: {"y": [x], "in": box(ms.Tensor([10**9, count]))}

    box = make_dataclass("Box", ["count"])

    assert fault(returning(1), returning(1), x) is None
    assert "result['in'].count differs in 1 of 2" in fault(returning(1), returning(2), x)


def test_infinities_neither_fail_nor_hide_a_fault():
    masked = tensor([1, -math.inf, math.nan])
    assert fault(double, double, masked) is None
    assert "off by 5.0e-01" in fault(double, lambda x: x * 3, masked)


def test_each_side_updates_arguments_of_its_own(x):
    def by_hand(shadows, params, decay):
        ops.assign(shadows[0], shadows[0] * decay + params[0] * (1 - decay))

    def fused(shadows, params, decay):
        msf.ops.ema_update(shadows, params, decay)

    args = [ms.Parameter(tensor(np.ones((4, 8))), "shadow")], [x], 0.9
    with BEST_CPU.running("EmaUpdate"):
        assert fault(by_hand, fused, *args) is None
    assert "args[0][0] after the call is off by" in fault(by_hand, lambda *_: None, *args)
    assert (args[0][0].asnumpy() == 1).all()


def test_a_view_stays_a_view(x):
    assert fault(lambda x: x.is_contiguous(), lambda x: False, x.transpose(1, 0)) is None


def test_the_gradient_of_a_custom_op(x):
    assert fault(double, doubling(lambda x, out, dout: (dout * 2,)), x, backward=True) is None
    wrong = doubling(lambda x, out, dout: (dout * 3,))
    assert fault(double, wrong, x) is None
    assert "the gradient of args[0] is off by 5.0e-01" in fault(double, wrong, x, backward=True)


def test_backward_is_timed(x):
    def launches(rounds):
        before = BEST_CPU.backend.launches("GeluGrad")
        compare({"mine": msf.ops.gelu}, x, backward=True, rounds=rounds)
        return BEST_CPU.backend.launches("GeluGrad") - before

    assert launches(5) - launches(1) == 4


def test_backward_in_each_mode(x, compiled):
    def stock(scale, x, index):
        return ops.gelu(x) * scale, index

    def mine(scale, x, index):
        return msf.ops.gelu(x) * scale, index

    with BEST_CPU.running("GeluGrad"):
        assert fault(stock, compiled(mine), 2.0, x, ms.Tensor([1]), backward=True) is None


def test_backward_through_a_partial(x, mode):
    def stopped(scale, x, power):
        return scale * ops.stop_gradient(x) ** power

    def right(scale, x, power):
        return scale * x**power

    assert fault(nn.GELU(), partial(msf.ops.gelu, approximate="tanh"), x, backward=True) is None
    sides = partial(right, 2.0, power=2), partial(stopped, 2.0, power=2)
    assert "gradient of args[0] is off" in fault(*sides, x, backward=True)


def test_unequal_or_unchecked_gradients_are_noted(x):
    layer = nn.Dense(8, 8)
    renamed = copy.deepcopy(layer)
    renamed.weight.name = "w"
    sides = {"cell": layer, "same": layer, "function": lambda x: layer(x), "renamed": renamed}
    function, other = compare(sides, x, backward=True).results[0].notes
    assert function.startswith("function: its gradients hold 32 values and the first side's 104")
    assert other == "renamed: unchecked, since only one of the sides has it: the gradient of w"


def test_the_weights_of_cells_get_gradients(x, mode):
    class Frozen(nn.LayerNorm):
        def construct(self, x):
            return self.layer_norm(x, self.gamma, ops.stop_gradient(self.beta))[0]

    stock, mine = nn.LayerNorm((8,)), msf.nn.LayerNorm((8,))
    with BEST_CPU.running("AffineLayerNormGrad"):
        assert fault(stock, mine, x, backward=True) is None
    assert "the gradient of beta is off" in fault(stock, Frozen((8,)), x, backward=True)
    assert [p.name for p in mine.get_parameters()] == ["gamma", "beta"]


def test_a_gradient_of_zero_is_no_fault(x):
    def exactly(x, y):
        return x * 0 + y

    def cancelling(x, y):
        return x * 0.1 + x * 0.6 - x * 0.7 + y

    assert ms.grad(cancelling)(x, x).asnumpy().any()
    assert fault(exactly, cancelling, x, x, backward=True) is None
    assert fault(cancelling, exactly, x, x, backward=True) is None
    assert fault(exactly, lambda x, y: ops.stop_gradient(-x) + x + y, x, x, backward=True)


def test_a_small_gradient_of_a_large_result_is_checked(x):
    def loss(slope):
        return lambda x: (x * slope).sum() + 1e4

    assert "gradient of args[0]" in fault(loss(1e-6), loss(2e-6), x, backward=True)


@pytest.mark.parametrize(
    ("sides", "options", "error", "message"),
    [
        ([double], {}, TypeError, "dict of callables by name, not list"),
        ({}, {}, ValueError, "empty"),
        ({1: double}, {}, TypeError, "must be a str"),
        ({"a": 3}, {}, TypeError, r"sides\['a'\] .* of type int"),
        ({"a": nn.GELU}, {}, TypeError, "is a class"),
        ({"a": double}, {"rounds": 0}, ValueError, "rounds"),
        ({"a": double}, {"tolerance": math.nan}, ValueError, "tolerance"),
        ({"a": double}, {"name": 1}, TypeError, "name"),
        ({"a": lambda x: {}["key"], "b": double}, {}, KeyError, "key"),
        ({"a": lambda x: None, "b": double}, {}, ValueError, "nothing to check"),
        ({"a": lambda x: x * math.nan, "b": double}, {}, ValueError, "nothing but NaN"),
        ({"a": ops.zeros_like, "b": double}, {"backward": True}, ValueError, "only zeros"),
        ({"a": ops.argmax}, {"backward": True}, ValueError, "float Tensor among the results"),
    ],
)
def test_bad_input(x, sides, options, error, message):
    with pytest.raises(error, match=message):
        compare(sides, x, **options)


def test_backward_needs_something_to_differentiate(x):
    with pytest.raises(ValueError, match="float Tensor argument"):
        compare({"a": lambda: x}, backward=True)


def test_a_failed_write_leaves_nothing(x, tmp_path):
    report = compare({"a": double}, x)
    with pytest.raises(ValueError, match="folder that exists"):
        report.save(tmp_path / "missing" / "run.json")
    with pytest.raises(ValueError, match=r"not as chart\.txt"):
        report.plot(tmp_path / "chart.txt")
    assert not list(tmp_path.iterdir())
