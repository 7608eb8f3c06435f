"""Norms and GELUs that are spelled out in small ops."""

from functools import partial

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import mindspore_fused as msf
from mindspore_fused.fusion import _planned
from tests.backends import BEST_CPU
from tests.fusion import converted
from tests.numeric import assert_all_close, assert_close, exact, normal

X, DY = (normal(np.random.default_rng(i), (2, 5, converted.WIDTH)) for i in range(2))


@pytest.mark.parametrize(
    ("make", "kernel"),
    [
        (converted.Module3, "LayerNorm"),
        (converted.WithCast, "LayerNorm"),
        (converted.Bare, "LayerNorm"),
        (converted.Nested, "LayerNorm"),
        (converted.LayerNorm, "Gelu"),
        (converted.InPlace, "LayerNorm"),
        (converted.FromMoments, "LayerNorm"),
        (converted.WithVar, "LayerNorm"),
        (converted.WithVarMean, "LayerNorm"),
        (converted.RootMeanSquare, "RmsNorm"),
        (converted.BareRootMeanSquare, "RmsNorm"),
        (converted.TanhForm, "Gelu"),
        (converted.TensorConstants, "Gelu"),
        (converted.FromChildren, "Gelu"),
    ],
)
def test_recognised(mode, make, kernel):
    cell = make()

    def weighted(x):
        return cell(x) * DY

    ms.set_context(mode=ms.PYNATIVE_MODE)
    out, (dx, dweights) = ms.value_and_grad(weighted, 0, cell.trainable_params())(X)
    ms.set_context(mode=mode)
    report = msf.fuse(cell)
    assert (list(report.fused), report.skipped) == ([""], {})
    with BEST_CPU.running(
        kernel, "Affine" * (kernel == "LayerNorm" and make is not converted.Bare) + f"{kernel}Grad"
    ):
        got, (got_dx, got_dweights) = ms.value_and_grad(weighted, 0, cell.trainable_params())(X)
        assert_all_close([got, got_dx, *got_dweights], exact([out, dx, *dweights]), arithmetic=2e-5)


@pytest.mark.parametrize(
    ("make", "kernel"),
    [
        (converted.Module3, "LayerNorm"),
        (converted.WithCast, "LayerNorm"),
        (converted.LayerNorm, "Gelu"),
    ],
)
def test_dtype_of_the_result_is_kept(make, kernel):
    cell, x = make(), X.astype(ms.float16)
    want = cell(x)
    assert msf.fuse(cell).fused
    with BEST_CPU.running(kernel):
        assert cell(x).dtype == want.dtype
        assert_close(cell(x), exact(want), arithmetic=3e-3)


def test_epsilon_is_kept():
    cell = converted.Module3()
    want = exact(cell(X * 1e-6))
    assert msf.fuse(cell).fused
    with BEST_CPU.running("LayerNorm"):
        assert_close(cell(x=X * 1e-6), want, arithmetic=2e-5)


def test_parameters_shared_between_layers():
    shared = converted.vector(1), converted.vector(2)
    model = ms.nn.SequentialCell([converted.Module3(shared=shared) for _ in range(2)])
    names, want = list(model.parameters_dict()), exact(model(X))
    assert len(msf.fuse(model).fused) == 2
    assert list(model.parameters_dict()) == names
    with BEST_CPU.running("LayerNorm"):
        assert_close(model(X), want, arithmetic=2e-5)


class Counting(converted.Bare):
    def __init__(self):
        super().__init__()
        self.seen = ms.Parameter(ms.Tensor(0.0), requires_grad=False)

    def construct(self, x):
        ms.ops.assign_add(self.seen, x.sum())
        return super().construct(x)


class Remembering(converted.Bare):
    def construct(self, x):
        self.last = x
        return super().construct(x)


LOG = []


class Logging(converted.Bare):
    def construct(self, x):
        LOG.append(1)
        return super().construct(x)


class Overwriting(converted.Bare):
    def construct(self, x):
        x -= x.mean(-1, keep_dims=True)
        return x / ms.ops.sqrt((x * x).mean(-1, keep_dims=True) + 1e-6)


class Detached(nn.Cell):
    def construct(self, x):
        u = x - ms.ops.stop_gradient(x.mean(-1, keep_dims=True))
        return u / ms.ops.sqrt((u * u).mean(-1, keep_dims=True) + 1e-6)


class Endless(converted.Bare):
    def construct(self, x):
        for _ in range(10**9):
            x = super().construct(x)
        return x


class ThroughNumPy(converted.Bare):
    def construct(self, x):
        return super().construct(ms.Tensor(x.asnumpy()))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (partial(converted.Module3, axis=0), "formula differs"),
        (converted.Unbiased, "formula differs"),
        (converted.EpsOutside, "formula differs"),
        (converted.Clamped, "no plain arithmetic"),
        (partial(converted.LayerNorm, root_two=1.41), "formula differs"),
        (Counting, "side effect"),
        (Remembering, "side effect"),
        (Logging, "side effect"),
        (Detached, "changes its gradient"),
        (Endless, "has a loop"),
        (ThroughNumPy, "runs only as Python"),
    ],
)
def test_look_alike_is_left_alone(make, reason):
    cell = make()
    before = type(cell), set(vars(cell))
    report = msf.fuse(cell)
    assert ((type(cell), set(vars(cell))), report.fused, LOG) == (before, {}, [])
    assert reason in report.skipped[""]


def test_input_is_overwritten_if_it_was():
    stock, cell, given = Overwriting(), Overwriting(), [X.copy(), X.copy()]
    msf.fuse(cell)
    assert_close(cell(given[0]), exact(stock(given[1])), arithmetic=2e-5)
    assert (exact(given[0]) == exact(given[1])).all()


class ByLength(converted.Bare):
    def construct(self, x):
        return super().construct(x) if x.shape[0] < 100 else x


class Truncating(converted.Bare):
    def construct(self, x):
        return super().construct(x[:, :64])


class Squeezing(converted.Bare):
    def construct(self, x):
        return super().construct(x.squeeze())


class ByLen(converted.Bare):
    def construct(self, x):
        return x if len(x) == 1 else super().construct(x)


class WithOption(converted.Bare):
    def construct(self, x, residual=None, skips=False):
        total = x if residual is None else x + residual
        return total if skips else super().construct(total)


CUBE = normal(np.random.default_rng(2), (converted.WIDTH,) * 3)


@pytest.mark.parametrize(
    ("make", "covered", "others"),
    [
        (partial(converted.Module3, axis=1), X[0], [lambda cell: cell(CUBE)]),
        (partial(converted.Module3, axis=2), X, [lambda cell: cell(CUBE[None])]),
        (converted.Module3, X, [lambda cell: cell(X.astype(ms.float64))]),
        (converted.Branching, X, [lambda cell: cell.set_train()(X)]),
        (ByLength, X, [lambda cell: cell(ms.ops.tile(X, (60, 1, 1)))]),
        (Truncating, X, [lambda cell: cell(ms.ops.tile(X, (1, 20, 1)))]),
        (Squeezing, X, [lambda cell: cell(X[:1])]),
        (ByLen, X, [lambda cell: cell(X[:1])]),
        (WithOption, X, [lambda cell: cell(X, DY), lambda cell: cell(X, None, True)]),
    ],
)
def test_call_that_was_not_confirmed_runs_the_original(mode, make, covered, others):
    stock, cell = make().set_train(False), make().set_train(False)
    assert msf.fuse(cell, example_inputs=covered).fused
    with BEST_CPU.running("LayerNorm"):
        assert_close(cell(covered), exact(stock(covered)), arithmetic=2e-5)
    count = BEST_CPU.backend.launches("LayerNorm")
    _planned._say_once.cache_clear()
    with pytest.warns(UserWarning, match="runs its original code"):
        assert all(np.array_equal(exact(call(cell)), exact(call(stock))) for call in others)
    assert BEST_CPU.backend.launches("LayerNorm") == count


def test_changed_cell_is_fused_again():
    cell = converted.Module3()
    first = msf.fuse(cell)
    cell.add_4_bias = 0.5
    want = exact(cell(X))
    second = msf.fuse(cell)
    with BEST_CPU.running("LayerNorm"):
        assert_close(cell(X), want, arithmetic=2e-5)
    second.undo()
    first.undo()
    assert type(cell) is converted.Module3


def test_to_float_after_fusing_keeps_the_kernel(mode):
    stock, cell = converted.WithCast(), converted.WithCast()
    msf.fuse(cell)
    want = stock.to_float(ms.float16)(X)
    with BEST_CPU.running("LayerNorm"):
        got = cell.to_float(ms.float16)(X)
        assert got.dtype == want.dtype
        assert_close(got, exact(want), arithmetic=4e-3)


EPS = 1e-5


def normalised(x):
    u = x - x.mean(-1, keep_dims=True)
    return u / ms.ops.sqrt((u * u).mean(-1, keep_dims=True) + EPS)


def test_follows_a_global(monkeypatch):
    class Cell(nn.Cell):
        def construct(self, x):
            return normalised(x)

    cell = Cell()
    assert msf.fuse(cell).fused
    monkeypatch.setitem(globals(), "EPS", 2.0)
    assert (exact(cell(X)) == exact(normalised(X))).all()


@pytest.mark.parametrize("change", ["attribute", "class"])
def test_follows_what_was_not_there(change):
    class Cell(converted.Bare):
        def construct(self, x):
            return super().construct(x) * getattr(self, "gain", 1.0)

    stock, cell = Cell(), Cell()
    assert msf.fuse(cell).fused
    if change == "class":
        Cell.construct = lambda self, x: x + 1
    stock.gain = cell.gain = 3.0 if change == "attribute" else 1.0
    assert np.array_equal(exact(cell(X)), exact(stock(X)))
