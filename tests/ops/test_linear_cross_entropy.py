"""Linear cross-entropy against float64, and what it spends."""

import math

import mindspore as ms
import numpy as np
import pytest

from mindspore_fused import ops
from mindspore_fused._catalog import SAMPLES
from mindspore_fused._catalog.cross_entropy import REDUCTIONS
from mindspore_fused._catalog.linear_cross_entropy import linear_cross_entropy
from mindspore_fused._runtime import autograd
from mindspore_fused.ops import _linear_cross_entropy, _linear_cross_entropy_fallback
from tests.backends import BEST_CPU, CUDA
from tests.emulators.vendor_ops import as_if_on
from tests.numeric import FLOATS, assert_all_close, assert_close, exact, gradients, normal, tensor
from tests.processes import python

KERNELS = {k.name for v in SAMPLES["linear_cross_entropy"].variants for k in v.kernels}
each_reduction = pytest.mark.parametrize("reduction", REDUCTIONS)


def problem(rows, inputs, classes, dtype=ms.float32):
    """The input, weight and bias, and labels of which a few are ignored."""
    rng = np.random.default_rng(0)
    target = rng.integers(0, classes, rows)
    target.flat[1::5] = -100
    shapes = (*rows, inputs), (classes, inputs), (classes,)
    return [normal(rng, shape, dtype, std=0.5) for shape in shapes], tensor(target, ms.int64)


def check(floats, target, run=lambda function: function, **options):
    x, weight, bias = exact(floats)
    want, backward = linear_cross_entropy(x, weight, exact(target), bias, **options)
    dloss = tensor(np.random.default_rng(1).uniform(0.5, 2, np.shape(want)), floats[0].dtype)

    def loss(x, weight, bias=None):
        return ops.linear_cross_entropy(x, weight, target, bias, **options)

    def both(*given):
        return loss(*given), *ms.ops.GradOperation(True, sens_param=True)(loss)(*given, dloss)

    given = [value for value in floats if value is not None]
    got = run(both)(*given)
    assert [value.dtype for value in got[1:]] == [value.dtype for value in given]
    assert_all_close(got, [want, *backward(exact(dloss))][: len(got)])


def launched(call):
    backend = BEST_CPU.backend
    before = {name: backend.launches(name) for name in KERNELS}
    with BEST_CPU.selected():
        call()
    return {name for name in KERNELS if backend.launches(name) > before[name]}


@pytest.fixture
def small_chunks(monkeypatch):
    """Of the fallback: five rows of 70 classes."""
    for name, value in {"CHUNK_LOGITS": 350, "_USUAL_ROWS": 15}.items():
        monkeypatch.setattr(_linear_cross_entropy_fallback, name, value)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@each_reduction
def test_values_and_gradients(cpu_route, dtype, reduction):
    floats, target = problem((2, 7), 33, 70, dtype)
    forward = "LinearCrossEntropy" if reduction == "none" else "ReducedLinearCrossEntropy"
    with cpu_route.running(forward):
        check(floats, target, reduction=reduction, label_smoothing=0.1)
        check([*floats[:2], None], target.astype(ms.int32), reduction=reduction)


@pytest.mark.usefixtures("small_chunks")
def test_mean_in_every_mode(route, compiled):
    with route.running("ReducedLinearCrossEntropy"):
        check(*problem((2, 7), 5, 70), compiled, label_smoothing=0.1)


@pytest.mark.parametrize("shape", [((), 4, 5), ((3,), 0, 5), ((3,), 4, 1)], ids=str)
@each_reduction
def test_degenerate_shapes(route, shape, reduction):
    with route.selected():
        check(*problem(*shape), reduction=reduction)


@pytest.mark.usefixtures("small_chunks")
def test_dynamic_shapes(route, mode):
    def loss(x, weight, target):
        return ops.linear_cross_entropy(x, weight, target)

    class Step(ms.nn.Cell):
        def construct(self, x, weight, target):
            return ms.value_and_grad(loss, (0, 1))(x, weight, target)

    step = Step()
    with route.selected():
        step.set_inputs(
            ms.Tensor(shape=[None, None, 5], dtype=ms.float32),
            tensor(np.zeros((70, 5))),
            ms.Tensor(shape=[None, None], dtype=ms.int64),
        )
        for rows in (2, 7), (1, 1):
            (x, weight, _), target = problem(rows, 5, 70)
            want, backward = linear_cross_entropy(*exact([x, weight, target]))
            got, grads = step(x, weight, target)
            assert_all_close([got, *grads], [want, *backward(1)[:2]])


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("target", [CUDA], ids=lambda target: target.name)
def test_a_gpu_takes_our_softmax_for_each_chunk(target, compiled):
    with target.running("CrossEntropy", "CrossEntropyGrad"), as_if_on("GPU", target):
        check(*problem((2, 7), 5, 70), compiled, label_smoothing=0.1)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_several_chunks_on_cpu(reduction):
    """A mean cuts the logits by rows, and the other by classes too. Equal rows keep this cheap."""
    floats, target = problem((7,), 3, 70001)
    x, weight, bias = exact(floats)
    want, backward = linear_cross_entropy(x, weight, exact(target), bias, reduction=reduction)
    dx, dweight, dbias = backward(np.ones_like(want))
    copies, is_mean = 100, reduction == "mean"  # 500 rows count, and a chunk holds 479.
    many, labels = tensor(np.tile(x, (copies, 1))), target.tile((copies,))

    def loss(x, weight, bias):
        return ops.linear_cross_entropy(x, weight, labels, bias, reduction=reduction)

    with BEST_CPU.running("LinearCrossEntropyAndGrad" if is_mean else "LinearCrossEntropyGrad"):
        got, grads = ms.value_and_grad(loss, (0, 1, 2))(many, *floats[1:])
    assert_close(got, want if is_mean else np.tile(want, copies))
    scale = 1 if is_mean else copies
    dx = np.tile(dx, (copies, 1)) * scale / copies
    assert_all_close(grads, [dx, dweight * scale, dbias * scale])


@pytest.mark.parametrize("rows", [0, 3])
@each_reduction
def test_every_label_ignored(route, reduction, rows):
    floats, target = problem((rows,), 4, 5)[0], tensor([-100] * rows, ms.int32)
    want = {"mean": np.nan, "sum": 0, "none": np.zeros(rows)}[reduction]

    def loss(x, weight, bias):
        return ops.linear_cross_entropy(x, weight, target, bias, reduction=reduction)

    with route.selected():
        got, grads = ms.value_and_grad(loss, (0, 1, 2))(*floats)
        assert_all_close([got, *grads], [want, *(np.zeros(t.shape) for t in floats)])


def test_each_row_has_its_own_upstream_gradient(route):
    def losses(weight):
        target = tensor([0, 1], ms.int32)
        return ops.linear_cross_entropy(tensor([[1], [2]]), weight, target, reduction="none")

    with route.selected():
        assert_close(gradients(losses, [tensor([[0], [0]])], tensor([0, 1]))[0], [[1], [-1]])


def test_a_bias_of_minus_infinity_bans_a_class(route):
    (x, weight, _), target = problem((3,), 4, 3)[0], tensor([0, 0, 0], ms.int32)
    with route.selected():
        check([x, weight, tensor([0, -math.inf, 1])], target)


def test_only_the_products_that_are_wanted():
    (x, weight, _), target = problem((4,), 3, 5)
    want = linear_cross_entropy(*exact([x, weight, target]), reduction="sum")[1](1)[0]

    def loss(x, weight, reduction="sum"):
        return ops.linear_cross_entropy(x, weight, target, reduction=reduction)

    def of_input(reduction):
        frozen = ms.Parameter(weight, requires_grad=False)
        return lambda: assert_close(ms.grad(lambda x: loss(x, frozen, reduction))(x), want)

    assert launched(lambda: loss(x, ms.Parameter(weight))) == {"ReducedLinearCrossEntropy"}
    assert launched(lambda: ms.grad(loss, (0, 1))(x, weight)) == {"LinearCrossEntropyAndGrad"}
    assert launched(of_input("sum")) == {"FrozenLinearCrossEntropyAndGrad"}
    assert launched(of_input("none")) == {"LinearCrossEntropy", "FrozenLinearCrossEntropyGrad"}


def test_a_model_with_tied_weights(route):
    (x, values, _), target = problem((4,), 3, 5)
    weight = ms.Parameter(values)
    _, backward = linear_cross_entropy(*exact([x + values[:4], values, target]))
    dx, dweight, _ = backward(1)
    dweight[:4] += dx

    def loss():
        return ops.linear_cross_entropy(x + weight[:4], weight, target)

    with route.selected():
        assert_close(ms.grad(loss, None, [weight])()[0], dweight)


def test_under_mixed_precision(route, mode):
    class Head(ms.nn.Cell):
        def construct(self, x, weight, target):
            return ops.linear_cross_entropy(x, weight, target)

    floats, target = problem((4,), 3, 5, ms.float16)
    want, backward = linear_cross_entropy(*exact([*floats[:2], target]))
    step = ms.value_and_grad(Head().to_float(ms.float16), (0, 1))
    with route.selected():
        loss, grads = step(floats[0].float(), floats[1].float(), target)
        assert_all_close([loss, *(g.half() for g in grads)], [want, *backward(1)[:2]])


def test_an_eager_step_on_cpu_takes_no_custom_op(monkeypatch):
    (x, weight, bias), target = problem((2, 3), 4, 5)
    monkeypatch.setattr(BEST_CPU.backend, "bind", None)
    with BEST_CPU.running("LinearCrossEntropyAndGrad", "LinearCrossEntropyGrad"):
        check([x, weight, bias], target)
        check([x, weight, bias], target, reduction="none")


def test_a_second_backward_pass_is_not_scaled_twice(monkeypatch):
    (x, weight, _), target = problem((4,), 3, 5)
    want = linear_cross_entropy(*exact([x, weight, target]))[1](3)[:2]

    def with_two_passes(run, bprop, reads, inputs):
        def twice(*args):
            assert_all_close(bprop(*args)[:2], want)
            return bprop(*args)

        return autograd.record(run, twice, reads, inputs)

    def loss(x, weight):
        return ops.linear_cross_entropy(x, weight, target)

    monkeypatch.setattr(_linear_cross_entropy, "record", with_two_passes)
    with BEST_CPU.running("LinearCrossEntropyAndGrad", "LinearCrossEntropyGrad"):
        assert_all_close(gradients(loss, [x, weight], tensor(3)), want)


MEMORY = """
x, weight = (ms.Tensor(np.ones((n, 2), "f")) for n in ({rows}, 128000))
target = ms.Tensor(np.arange({rows}))
step = ms.value_and_grad(msf.ops.linear_cross_entropy, (0, 1))
step = ms.jit(step) if {is_compiled} else step
with msf.use_backend("{policy}"):
    step(x[:2], weight[:2], target[:2])
    before = peak_kb()
    loss, (dx, dweight) = step(x, weight, target)
    assert abs(loss.asnumpy() - np.log(128000)) < 1e-3 and dweight.asnumpy().any()
print(peak_kb() - before)
"""


@pytest.mark.parametrize(
    ("policy", "rows", "is_compiled"),
    [("native", 4096, False), ("fallback", 343, False), ("fallback", 343, True)],
)
def test_memory_is_under_300_mb(policy, rows, is_compiled):
    """The logits of 4,096 rows are 2,100 MB. Those of 343 and their gradient are 350."""
    done = python(MEMORY.format(policy=policy, rows=rows, is_compiled=is_compiled))
    assert int(done.stdout.split()[-1]) * 1024 < 300e6


(X, WEIGHT, BIAS), TARGET = problem((2,), 3, 4)


@pytest.mark.parametrize(
    ("error", "named", "args"),
    [
        (ValueError, "input", (tensor(1), WEIGHT, TARGET)),
        (ValueError, "weight", (X, BIAS, TARGET)),
        (ValueError, "weight", (X, tensor(np.ones((3, 4))), TARGET)),
        (ValueError, "weight", (X, tensor(np.ones((0, 3))), TARGET)),
        (TypeError, "target", (X, WEIGHT, tensor([0, 1]))),
        (ValueError, "target", (X, WEIGHT, tensor([0], ms.int32))),
        (ValueError, "target holds the label 4", (X, WEIGHT, tensor([0, 4], ms.int32))),
        (ValueError, "bias", (X, WEIGHT, TARGET, tensor([0, 1]))),
    ],
)
def test_bad_arguments(error, named, args):
    with pytest.raises(error, match=f"^{named}"):
        ops.linear_cross_entropy(*args)
