"""`add_missing_cpu_ops`, beside PyTorch in float64."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, mint

import mindspore_fused as msf
from mindspore_fused.missing_ops import _install
from mindspore_fused.missing_ops._table import table
from tests.processes import python

torch = pytest.importorskip("torch")

RNG = np.random.default_rng(0)
X, Y, ROW = RNG.normal(size=(3, 4)), RNG.normal(size=(4, 5)), RNG.normal(size=4)
IMAGES, FILTERS = RNG.normal(size=(2, 4, 7, 6)), RNG.normal(size=(4, 2, 3, 2))
IDS = np.array([[2, 0], [2, 1]])
TIES = np.array([[1, np.nan, 1, -np.inf], [-np.inf, 2, -np.inf, 2]])


def F(m):
    return m.nn.functional


def filled(m, x):
    a, b, c = x * 1, x * 1, x * 1
    a.zero_()
    b.fill_(3.0)
    c.masked_fill_(x[0] > 0, -7.0)
    return a + x, b * x, c


def cloned(m, x):
    y = x * 1
    copies = y.clone(), m.clone(y.T)
    y.zero_()
    return copies


# `m` is `mint` or `torch`.
CALLS = {
    "arange": (lambda m: (m.arange(5), m.arange(7, 1, -2), m.arange(3, 3), m.arange(0, 9, 0.1)),),
    "full": (lambda m: (m.full((2, 1), 1.5), m.full((2,), 3), m.full((), True)),),
    "like": (lambda m, x, i: (m.ones_like(x), m.zeros_like(i), m.full_like(x, -2)), X, IDS),
    "fills": (filled, X),
    "embedding": (lambda m, i, w: F(m).embedding(i, w), IDS, X),
    "embedding with padding": (lambda m, i, w: F(m).embedding(i, w, padding_idx=-1), IDS, X),
    "addmm": (lambda m, b, x, y: m.addmm(b, x, y, beta=2, alpha=0.5), Y[0], X, Y),
    "addmm ignores NaN": (lambda m, x, y: m.addmm(y[0] * np.nan, x, y, beta=0)[0, 0] > 0, X, Y),
    "conv2d": (
        lambda m, x, w, b: F(m).conv2d(x, w, b, (2, 1), (1, 2), (1, 2), 2),
        *(IMAGES, FILTERS, ROW),
    ),
    "conv2d of one image": (lambda m, x, w: F(m).conv2d(x, w), IMAGES[0, :2], FILTERS),
    "log_softmax": (lambda m, x: (F(m).log_softmax(x, 0), F(m).log_softmax(x * 99, -1)), X),
    "cross_entropy": (lambda m, x, i: F(m).cross_entropy(x, i), X, np.array([3, -100, 0])),
    "layer_norm": (lambda m, x, w: F(m).layer_norm(x, (4,), w, w * 2, 0.1), X, ROW),
    "mse_loss": (lambda m, x: F(m).mse_loss(x, x * x), X),
    "gelu": (lambda m, x: (F(m).gelu(x), F(m).gelu(x, approximate="tanh")), X),
    "clone": (cloned, X),
    "pad": (lambda m, x, i: (F(m).pad(x, (-1, 2, 1, -2)), F(m).pad(i, (0, 1), value=-9)), X, IDS),
    "stack": (lambda m, x: (m.stack([x, x * 2]), m.stack((x, -x), dim=-1)), X),
    "tril": (lambda m, x: (m.tril(x, -1), m.tril(x > 0)), X),
    "one_hot": (lambda m, i: (F(m).one_hot(i, 4), F(m).one_hot(i, -1)), IDS),
    "norm": (lambda m, x: (m.norm(x), m.norm(x * 0, 2, 1), m.norm(x, 1, -1, True)), X),
    "outer": (lambda m, x, y: m.outer(x, y), ROW, Y[0]),
    "index_select": (lambda m, x, i: m.index_select(x, 1, i), X, IDS.ravel()),
    "cumsum": (lambda m, x: (m.cumsum(x, -1), m.cumsum(x > 0, 0)), X),
    "repeat_interleave": (
        lambda m, x, i: (m.repeat_interleave(x, 2), m.repeat_interleave(x, i, dim=1)),
        *(X, IDS.ravel()),
    ),
    "argmax": (lambda m, x, i: (m.argmax(x), m.argmax(x, 1, True), m.argmax(i, dim=0)), TIES, IDS),
    "scatter_": (
        lambda m, x, i: (
            (x * 1).scatter_(1, i, (x * x)[1:, 2:]),
            (x > 9).scatter_(dim=-1, index=i, value=True),
        ),
        *(X, IDS),
    ),
    "topk": (lambda m, x: (*m.topk(x, 2), *m.topk(x, 1, 0, False), *m.topk(x, 0)), X),
    "sort": (lambda m, x, i: (*m.sort(x, dim=0), *m.sort(i, descending=True)), X, IDS),
    "sort of ties": (lambda m, x: m.sort(x, descending=True, stable=True)[1], TIES),
}


@pytest.fixture
def added():
    handle = msf.add_missing_cpu_ops()
    yield handle
    handle.undo()


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple) else (results,)


@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients(added, name):
    call, *arrays = CALLS[name]
    floats = tuple(i for i, array in enumerate(arrays) if array.dtype == float)
    theirs = [torch.tensor(array, requires_grad=i in floats) for i, array in enumerate(arrays)]
    ours = [Tensor(array, ms.float32 if i in floats else None) for i, array in enumerate(arrays)]
    want, got = as_tuple(call(torch, *theirs)), as_tuple(call(mint, *ours))
    assert len(got) == len(want)
    for a, b in zip(got, want):
        b = b.detach().numpy()
        assert (a.shape, a.asnumpy().dtype) == (b.shape, "f4" if b.dtype.kind == "f" else b.dtype)
        np.testing.assert_allclose(a.asnumpy(), b, 1e-5, 1e-5)
    pulls = {
        i: RNG.normal(size=b.shape) for i, b in enumerate(want) if b.requires_grad and b.numel()
    }
    if not pulls:
        return

    def pulled(m, tensor, *inputs):
        results = as_tuple(call(m, *inputs))
        return sum((results[i] * tensor(np.float32(pull))).sum() for i, pull in pulls.items())

    want = torch.autograd.grad(pulled(torch, torch.tensor, *theirs), [theirs[i] for i in floats])
    got = ms.grad(lambda *inputs: pulled(mint, Tensor, *inputs), floats)(*ours)
    for a, b in zip(as_tuple(got), want):
        np.testing.assert_allclose(a.asnumpy(), b.numpy(), 1e-4, 1e-4)


def test_a_write_through_a_view_arrives(added):
    def write(x):
        x.view(12).fill_(1.0)
        x[0].zero_()
        x[:, 2].fill_(3.0)
        x[2, 3].fill_(4.0)
        return x

    assert write(mint.ones((3, 4)) * 2).tolist() == write(torch.zeros(3, 4)).tolist()


def test_a_write_through_a_view_raises_under_a_gradient():
    """In a process of its own, because an exception there leaves MindSpore broken."""
    code = "msf.add_missing_cpu_ops(); ms.grad(lambda x: (x * 1)[1:].zero_())(x)"
    assert "cannot write here to a tensor that is a view" in python(code, check=False).stderr


def test_rms_norm(added):
    x, weight = torch.tensor(X, requires_grad=True), torch.tensor(ROW)
    want = F(torch).rms_norm(x, (4,), weight, 0.5).sum()
    step = ms.value_and_grad(lambda x: ms.ops.rms_norm(x, Tensor(ROW, ms.float32), 0.5)[0].sum())
    got, gradient = step(Tensor(X, ms.float32))
    assert got.item() == pytest.approx(want.item(), 1e-5)
    np.testing.assert_allclose(gradient.asnumpy(), torch.autograd.grad(want, x)[0], 1e-4, 1e-5)


DRAWS = {
    "randn": lambda m: m.randn(20000),
    "rand": lambda m: m.rand(20000),
    "normal_": lambda m: m.ones(20000).normal_(2, 3),
    "uniform_": lambda m: m.ones(20000).uniform_(-1, 3),
    "dropout": lambda m: F(m).dropout(m.ones(20000), 0.3),
    "with replacement": lambda m: m.multinomial(m.arange(4.0), 20000, True),
    "without": lambda m: m.multinomial(m.arange(4.0) * m.ones((20000, 1)), 2)[:, 1],
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_follow_the_seed_and_pytorchs_distribution(added, name):
    def two_draws():
        ms.manual_seed(3)
        return [DRAWS[name](mint).asnumpy() for _ in range(2)]

    first, second = two_draws()
    assert np.array_equal([first, second], two_draws())
    assert not np.array_equal(first, second)
    torch.manual_seed(0)
    want = DRAWS[name](torch).numpy()
    assert first.dtype == want.dtype
    for level in np.quantile(want, np.linspace(0.02, 0.98, 25)):
        assert (first <= level + 1e-6).mean() == pytest.approx((want <= level).mean(), abs=0.02)


def test_dropout_passes_the_gradient_where_it_keeps(added):
    def dropped(x):
        y = mint.nn.Dropout(0.5).set_train()(x)
        return y.sum(), y

    (_, y), gradient = ms.value_and_grad(dropped, has_aux=True)(mint.ones(64))
    assert set(y.tolist()) == {0, 2}
    assert gradient.tolist() == y.tolist()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: F(mint).embedding(Tensor([-1]), x), IndexError, "-1 is outside .* 3 rows"),
        (lambda x: F(mint).embedding(Tensor([3]), x), IndexError, "3 is outside"),
        (lambda x: F(mint).embedding(Tensor([0]), x, max_norm=1.0), NotImplementedError, "max_n"),
        (lambda x: mint.topk(x, 5), ValueError, "k must be from 0 to 4"),
        (lambda x: mint.multinomial(x, 1), ValueError, "not negative"),
        (lambda x: mint.multinomial(x * x, 5), ValueError, "need replacement"),
        (lambda x: mint.arange(0, 3, -1), ValueError, "does not lead"),
    ],
)
def test_errors(added, call, error, message):
    with pytest.raises(error, match=message):
        call(Tensor(X, ms.float32))


def test_undo_and_a_second_call():
    members = [dict(vars(entry.owner)) for entry in table()]
    first, second = msf.add_missing_cpu_ops(), msf.add_missing_cpu_ops()
    assert "Arange" in first.names
    assert second.names == []
    second.undo()
    assert mint.arange(2).tolist() == [0, 1]
    first.undo()
    first.undo()
    assert members == [dict(vars(entry.owner)) for entry in table()]
    with pytest.raises(RuntimeError, match="Arange"):
        mint.arange(2).asnumpy()


def test_an_op_that_runs_is_left_alone(monkeypatch):
    def has_a_kernel_now(*_):
        return Tensor([7])

    monkeypatch.setattr(ms.ops.auto_generate.Arange, "__call__", has_a_kernel_now)
    handle = msf.add_missing_cpu_ops()
    assert "Arange" not in handle.names
    assert mint.arange(2).tolist() == [7]
    handle.undo()


def test_other_devices_keep_their_ops(added, monkeypatch):
    monkeypatch.setattr(_install, "is_on_cpu", lambda: False)
    with pytest.raises(RuntimeError, match="Arange"):
        mint.arange(2).asnumpy()
    added.undo()
    assert msf.add_missing_cpu_ops().names == []


def test_it_draws_no_random_number():
    ms.manual_seed(0)
    before = ms.get_rng_state().tolist()
    msf.add_missing_cpu_ops().undo()
    assert ms.get_rng_state().tolist() == before
