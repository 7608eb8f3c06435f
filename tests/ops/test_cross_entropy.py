"""Cross-entropy against float64."""

import math

import mindspore as ms
import numpy as np
import pytest

import mindspore_fused as msf
from mindspore_fused import ops
from mindspore_fused._catalog.cross_entropy import REDUCTIONS, Rows, cross_entropy
from tests.backends import BEST_CPU, CUDA, FALLBACK
from tests.numeric import FLOATS, assert_all_close, assert_close, exact, gradients, normal, tensor
from tests.processes import python
from tests.turns import jit_or_graph

INF = math.inf
each_reduction = pytest.mark.parametrize("reduction", REDUCTIONS)


def labels(values, dtype=ms.int32):
    return tensor(values, dtype)


def kernels(reduction):
    return "CrossEntropy" if reduction == "none" else "ReducedCrossEntropy", "CrossEntropyGrad"


def loss_and_gradient(x, target, **options):
    def loss(x):
        return ops.cross_entropy(x, target, **options)

    return ms.value_and_grad(loss)(x)


def check(backend, x, target, weight=None, **options):
    """For logits whose classes lie along the last axis."""
    reduction = options.get("reduction", "mean")
    want, backward = cross_entropy(exact(x), exact(target), exact(weight), **options)
    dloss = tensor(np.random.default_rng(1).uniform(0.5, 2, np.shape(want)), x.dtype)

    def loss(x, weight):
        return ops.cross_entropy(x, target, weight, **options)

    with backend.running(*kernels(reduction)):
        assert_close(loss(x, weight), want)
        assert_all_close(gradients(loss, [x, weight], dloss), backward(exact(dloss)))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@each_reduction
def test_labels(backend, dtype, reduction):
    rng = np.random.default_rng(0)
    x, weight = normal(rng, (5, 2100 + 3), dtype, std=3), tensor(rng.uniform(0.5, 2, 2103))
    target = [0, 2102, -100, 2048, 17]
    check(backend, x, labels(target), reduction=reduction)
    check(backend, x, labels(target, ms.int64), weight, reduction=reduction, label_smoothing=0.1)


@each_reduction
def test_probabilities(backend, reduction):
    """They need not add up to 1, and have a gradient too."""
    rng = np.random.default_rng(0)
    x, weight = normal(rng, (4, 19)), tensor(rng.uniform(0.5, 2, 19))
    target = tensor(rng.random((4, 19)) * (rng.random((4, 19)) < 0.5))
    check(backend, x, target, reduction=reduction)
    check(backend, x, target, weight, reduction=reduction, label_smoothing=0.25)
    surprise = Rows(exact(x), exact(target), None, -100, 0).surprise
    with backend.running(*kernels(reduction)):
        dtarget = ms.grad(lambda t: ops.cross_entropy(x, t, weight, 0, reduction, 0.25))(target)
        assert_close(dtarget, 0.75 * exact(weight) * surprise / (4 if reduction == "mean" else 1))


def test_smoothing_leaves_ignored_rows_alone(backend):
    with backend.running(*kernels("mean")):
        x = tensor([[0, math.log(3)], [5, -5]])
        loss, dx = loss_and_gradient(x, labels([1, -100]), label_smoothing=0.2)
        assert exact(loss) == pytest.approx(0.3975, abs=5e-5)
        assert_close(dx, [[0.15, -0.15], [0, 0]])


def test_a_vocabulary_far_from_zero(backend):
    rng = np.random.default_rng(0)
    x = normal(rng, (2, 50257), mean=1e4, std=2)
    check(backend, x, labels([50256, 3]), label_smoothing=0.5)


def test_logits_of_minus_infinity(backend):
    """Whole blocks of them too, and beside a probability of 0."""
    x = np.full((3, 4200), -INF)
    x[0, -2:], x[1, :2], x[2, 2500] = (1, 2), (-1e30, -1e30), 7
    check(backend, tensor(x), labels([4198, 0, 2500]), reduction="none")
    check(backend, tensor(x), tensor(np.isfinite(x) / 2), reduction="none")


@pytest.mark.parametrize(
    ("row", "want"), [([-INF, 0], INF), ([-INF, -INF], np.nan), ([0, np.nan], np.nan)]
)
def test_a_bad_row_spoils_no_other(backend, row, want):
    x = tensor([row, row, [0, 0], [0, 0]])
    with backend.running(*kernels("none")):
        losses, dx = loss_and_gradient(x, labels([0, -100, 1, 0]), reduction="none")
        assert_close(losses, [want, 0, math.log(2), math.log(2)])
        assert_close(dx[1:], [[0, 0], [0.5, -0.5], [-0.5, 0.5]])


@pytest.mark.parametrize("rows", [0, 3])
@each_reduction
def test_no_row_counts(backend, reduction, rows):
    x, want = tensor(np.ones((rows, 4))), {"mean": np.nan, "sum": 0, "none": np.zeros(rows)}
    with backend.running(*kernels(reduction)):
        loss, dx = loss_and_gradient(x, labels([2] * rows), ignore_index=2, reduction=reduction)
        dx.asnumpy()  # MindSpore launches late, and the comparison does not read an empty tensor.
        assert_close(loss, want[reduction])
        assert_close(dx, np.zeros((rows, 4)))


@pytest.mark.parametrize("label", [2, -1, 2**32])
def test_label_out_of_range_raises_on_cpu(route, label):
    x = tensor([[0, 0]])
    with route.selected():
        with pytest.raises(ValueError, match=f"target holds the label {label},"):
            ops.cross_entropy(x, labels([label], ms.int64))
        assert_close(loss_and_gradient(x, labels([0]))[1], [[-0.5, 0.5]])


def test_label_out_of_range_under_a_gradient():
    """In a process of its own, because an exception there can break MindSpore's later ops."""
    done = python("""
        step = ms.grad(msf.ops.cross_entropy)
        for _ in range(3):
            try:
                step(x[None] * 0, ms.Tensor([2]))
            except ValueError as error:
                print(error)
        print(step(x[None] * 0, ms.Tensor([0])).tolist())
    """)
    assert done.stdout.count("target holds the label 2,") == 3
    assert done.stdout.endswith("[[-0.5, 0.5]]\n")


def test_compiled_label_out_of_range_raises_in_the_cpu_kernel(capfd):
    with BEST_CPU.selected(), pytest.raises(RuntimeError):
        ms.jit(loss_and_gradient)(tensor([[0, 0]]), labels([2]))[0].asnumpy()
    assert "neither a class nor ignore_index" in capfd.readouterr().err


@pytest.mark.parametrize("target", [FALLBACK, CUDA], ids=lambda target: target.name)
def test_label_out_of_range_is_nan_elsewhere(target):
    weight = tensor([1, 1])

    def both(x, given):
        return loss_and_gradient(x, given, weight=weight, reduction="none")

    with target.running(*kernels("none")):
        losses, dx = ms.jit(both)(tensor(np.zeros((4, 2))), labels([2, -1, 2**32, 1], ms.int64))
        assert_close(losses, [np.nan] * 3 + [math.log(2)])
        assert_close(dx, [[np.nan] * 2] * 3 + [[0.5, -0.5]])


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_16_bits_with_more_axes(route, dtype):
    rng = np.random.default_rng(0)
    x, target = normal(rng, (2, 5, 3), dtype), rng.integers(0, 5, (2, 3))
    want, backward = cross_entropy(exact(x).swapaxes(1, 2), target)
    with route.running(*kernels("mean")):
        got = loss_and_gradient(x, labels(target))
        assert_all_close(got, [want, backward(1)[0].swapaxes(1, 2)])


def test_under_mixed_precision(route, mode):
    """The sums stay in float32."""
    x, target = tensor(np.zeros((2, 70000)), ms.float16), labels([0, 69999])
    with route.running("ReducedCrossEntropy"):
        loss = msf.nn.CrossEntropyLoss().to_float(ms.float16)(x, target)
        assert loss.dtype == ms.float16
        assert_close(loss, math.log(70000))


@pytest.mark.without_queues
@pytest.mark.parametrize("shape", [(5,), (3, 5), (3, 5, 2), (3, 5, 2, 4), (2, 5, 1, 3, 2)], ids=str)
@pytest.mark.parametrize("kind", ["labels", "labels with an axis", "probabilities"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_every_rank_as_stock(route, shape, kind, reduction):
    rng, axis = np.random.default_rng(0), min(len(shape) - 1, 1)
    x, weight = normal(rng, shape), None if len(shape) == 1 else tensor(rng.uniform(0.5, 2, 5))
    classes = rng.integers(0, 5, shape[:axis] + shape[axis + 1 :])
    target = tensor(rng.random(shape)) if kind == "probabilities" else labels(classes)
    given = labels(np.expand_dims(classes, axis)) if kind == "labels with an axis" else target
    settings = weight, -100, reduction, 0.25
    want = ms.value_and_grad(ms.nn.CrossEntropyLoss(*settings), 0)(x, target)
    with route.running(*kernels(reduction)):
        got = ms.value_and_grad(msf.nn.CrossEntropyLoss(*settings), 0)(x, given)
        assert_all_close(got, exact(want), arithmetic=2e-5)  # Stock's exp is exact only to 5e-6.


@jit_or_graph
@pytest.mark.parametrize(
    "target", [labels([1, -100, 4]), tensor(np.eye(3, 5))], ids=["labels", "probabilities"]
)
def test_weighted_mean_in_every_mode(route, compiled, target):
    rng = np.random.default_rng(0)
    x, weight = normal(rng, (3, 5)), tensor(rng.uniform(0.5, 2, 5))
    want, backward = cross_entropy(*exact([x, target, weight]), label_smoothing=0.25)

    def loss(x, weight):
        return ops.cross_entropy(x, target, weight, label_smoothing=0.25)

    def both(x, weight):
        return ms.value_and_grad(loss, (0, 1))(x, weight)

    with route.running(*kernels("mean")):
        got, grads = compiled(both)(x, weight)
        assert_all_close([got, *grads], [want, *backward(1)])


def test_dynamic_shapes(route, mode):
    class Step(ms.nn.Cell):
        def __init__(self):
            super().__init__()
            self.step = ms.value_and_grad(msf.nn.CrossEntropyLoss(label_smoothing=0.25), 0)

        def construct(self, x, target):
            return self.step(x, target)

    rng, step = np.random.default_rng(0), Step()
    with route.running(*kernels("mean")):
        step.set_inputs(
            ms.Tensor(shape=[None] * 3, dtype=ms.float32),
            ms.Tensor(shape=[None] * 2, dtype=ms.int32),
        )
        for shape in (2, 7, 3), (3, 4, 1):
            x, target = normal(rng, shape), rng.integers(0, 4, shape[::2])
            want, backward = cross_entropy(exact(x).swapaxes(1, 2), target, label_smoothing=0.25)
            assert_all_close(step(x, labels(target)), [want, backward(1)[0].swapaxes(1, 2)])


def test_a_graph_may_return_the_loss_in_a_dict(route):
    def outputs(x, target):
        return {"loss": ops.cross_entropy(x, target), "cache": None}

    with route.running("ReducedCrossEntropy"):
        assert_close(ms.jit(outputs)(tensor([[0, 0]]), labels([1]))["loss"], math.log(2))


def test_the_fallback_has_second_derivatives():
    target = labels([1])

    def loss(x):
        return ops.cross_entropy(x, target)

    def first_slope(x):
        return ms.grad(loss)(x)[0, 0]

    with FALLBACK.selected():
        assert_close(ms.jit(ms.grad(first_slope))(tensor([[0, 0]])), [[0.25, -0.25]])


def test_float64_takes_the_fallback():
    x, target = normal(np.random.default_rng(0), (3, 5), ms.float64), labels([1, -100, 4])
    want, backward = cross_entropy(exact(x), exact(target), label_smoothing=0.1)
    with msf.use_backend("auto"):
        got = loss_and_gradient(x, target, label_smoothing=0.1)
    assert_all_close(got, [want, backward(1)[0]], arithmetic=1e-14)


X, TARGET = tensor(np.ones((2, 3))), labels([0, 1])


@pytest.mark.parametrize(
    ("error", "named", "args"),
    [
        (ValueError, "input", (tensor(1), labels(0))),
        (ValueError, "input", (tensor(np.ones((2, 0))), TARGET)),
        (TypeError, "target", (X, [0, 1])),
        (TypeError, "target", (X, labels([0, 1], ms.uint8))),
        (ValueError, "target", (X, labels([0, 1, 2]))),
        (ValueError, "target", (X, labels(np.ones((2, 3))))),
        (ValueError, "target", (X, tensor([0, 1]))),
        (ValueError, "weight", (X, TARGET, tensor([1, 1]))),
        (TypeError, "weight", (X, TARGET, labels([1, 1, 1]))),
        (TypeError, "ignore_index", (X, TARGET, None, 1.0)),
        (ValueError, "ignore_index", (X, TARGET, None, 2**63)),
        (ValueError, "reduction", (X, TARGET, None, -100, "max")),
        (ValueError, "label_smoothing", (X, TARGET, None, -100, "sum", 1.5)),
    ],
)
def test_bad_arguments(error, named, args):
    with pytest.raises(error, match=f"^{named}"):
        ops.cross_entropy(*args)
