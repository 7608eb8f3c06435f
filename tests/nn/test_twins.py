"""A twin takes what its stock twin takes, by position and by keyword, and returns the same."""

import inspect

import mindspore as ms
import numpy as np
import pytest

import mindspore_fused as msf
from tests import reference
from tests.numeric import assert_close, exact, normal, randomized, tensor

pytestmark = pytest.mark.filterwarnings("ignore:attention runs on pure ops")

TWINS = [
    "ops.clip_by_global_norm",
    "ops.cross_entropy",
    "ops.dense",
    "ops.gelu",
    "ops.layer_norm",
    "ops.rms_norm",
    "ops.rotary_position_embedding",
    "ops.swiglu",
    "nn.CrossEntropyLoss",
    "nn.Dense",
    "nn.GELU",
    "nn.LARS",
    "nn.LayerNorm",
    "nn.MultiheadAttention",
    "nn.TransformerEncoderLayer",
]
ONLY_NAMESAKES = ["train.LossMonitor"]  # It mirrors the model zoo's callback of that name.


def find(package, path):
    module, name = path.split(".")
    return getattr(getattr(package, module), name, None)


def test_every_namesake_is_listed():
    modules = [name for name in msf.__all__ if inspect.ismodule(getattr(msf, name))]
    public = [f"{m}.{name}" for m in modules if hasattr(ms, m) for name in getattr(msf, m).__all__]
    assert {path for path in public if find(ms, path)} == {*TWINS, *ONLY_NAMESAKES}


def parameters(function):
    """Those of the function itself, where stock has wrapped it in a check or a warning."""
    found = inspect.signature(function).parameters
    if list(found)[-2:] == ["args", "kwargs"]:
        (inner,) = filter(inspect.isfunction, inspect.getclosurevars(function).nonlocals.values())
        return parameters(inner)
    return list(found.values())


def described(p):
    return p.name, p.kind, "a function" if inspect.isfunction(p.default) else p.default


@pytest.mark.parametrize("path", TWINS)
def test_signature(path):
    def functions(twin):
        return [twin.__init__, twin.construct] if inspect.isclass(twin) else [twin]

    for ours, stock in zip(functions(find(msf, path)), functions(find(ms, path))):
        # An optional keyword of our own gets in no caller's way.
        shared = [p for p in parameters(ours) if p.kind != p.KEYWORD_ONLY or p.default is p.empty]
        assert list(map(described, shared)) == list(map(described, parameters(stock)))


_rng = np.random.default_rng(0)
X, KEY, VALUE = normal(_rng, (3, 2, 8)), normal(_rng, (3, 2, 5)), normal(_rng, (3, 2, 7))
WEIGHT, BIAS = normal(_rng, 8), normal(_rng, 8)
FUTURE = tensor(np.triu(np.ones((3, 3)), 1), ms.bool_)
PADDING = tensor([[0, 0, 0], [0, 0, 1]], ms.bool_)
SCORES = normal(_rng, (3, 3))


def by_position(function, args, like):
    return function(*args)


def by_keyword(function, args, like):
    """With the names that `like`, which is stock's, has for them."""
    names = [p.name for p in parameters(like) if p.name != "self"]
    return function(**dict(zip(names, args)))


each_way = pytest.mark.parametrize("call", [by_position, by_keyword])


def assert_same(got, stock):
    assert type(got) is type(stock)
    if isinstance(stock, tuple):
        assert len(got) == len(stock)
        for pair in zip(got, stock):
            assert_same(*pair)
    else:
        assert got.dtype == stock.dtype
        assert_close(got, exact(stock), arithmetic=2e-5)  # Stock's exp is exact only to 5e-6.


@each_way
@pytest.mark.parametrize("rest", [(), ("none",), ("tanh",), (np.str_("tanh"),)], ids=repr)
def test_gelu(route, call, rest):
    with route.running("Gelu"):
        assert_same(call(msf.ops.gelu, (X, *rest), ms.ops.gelu), ms.ops.gelu(X, *rest))


@each_way
@pytest.mark.parametrize(
    "rest",
    [
        (8,),
        ([8], WEIGHT),
        ((8,), None, BIAS),
        (np.int64(8), WEIGHT, BIAS, np.float32(0.5)),
        ([np.int32(8)], WEIGHT, BIAS, np.float64(0.5)),
        ((ms.Tensor(8),), WEIGHT, BIAS, ms.Tensor(0.5)),
        ((8,), WEIGHT, BIAS, 1),
    ],
)
def test_layer_norm(route, call, rest):
    """Stock's reads these arguments, but then has no CPU kernel to compare with."""
    want, _ = reference.layer_norm(exact(X), *exact(rest[1:3]), *map(float, rest[3:]))
    with route.running("LayerNorm"):
        assert_close(call(msf.ops.layer_norm, (X, *rest), ms.ops.layer_norm), want)


@each_way
@pytest.mark.parametrize(
    "args",
    [
        (X, X[0]),
        (X, X[0], BIAS[:2]),
        (X, X[0], BIAS[0]),
        (X, WEIGHT, BIAS[0]),
        (BIAS, X[0]),
        (BIAS, WEIGHT),
    ],
)
def test_dense(route, call, args):
    want = exact(args[0]) @ exact(args[1]).T + sum(exact(args[2:]))
    with route.running("Dense"):
        assert_close(call(msf.ops.dense, args, ms.ops.dense), want)


def test_eps_in_a_tensor_has_the_range_of_a_number():
    with pytest.raises(ValueError, match="eps must be finite"):
        msf.ops.layer_norm(X, 8, eps=ms.Tensor(-1.0))


def test_compiled_code_takes_the_same_forms(route, compiled):
    width, eps, axis = np.int64(8), np.float32(0.5), np.int64(-1)
    cell = msf.nn.LayerNorm([8], axis, axis, epsilon=ms.Tensor(0.5))

    def chain(x):
        return cell(msf.ops.gelu(msf.ops.layer_norm(x, [width], eps=eps), "tanh"))

    active, _ = reference.gelu(reference.layer_norm(exact(X), eps=0.5)[0], None, "tanh")
    with route.running("LayerNorm", "Gelu"):
        assert_close(compiled(chain)(X), reference.layer_norm(active, eps=0.5)[0])


ATTENTION, LAYER = "MultiheadAttention", "TransformerEncoderLayer"
# A Cell, a kernel that it runs, its arguments, and those of a call.
CELLS = [
    ("Dense", "Dense", (8, 3), (X,)),
    ("Dense", "Dense", (8, 3, "normal", "zeros", False, None, ms.float32), (BIAS,)),
    ("Dense", "Dense", (8, 3, None, None, True, "softmax"), (X,)),
    ("Dense", "Dense", (8, 3, None, None, True, ms.nn.Softmax(0)), (X,)),
    *[
        ("Dense", "ActivatedDense", (8, 3, None, None, True, activation), (X,))
        for activation in ("relu", "gelu", "silu", ms.nn.GELU(False), ms.ops.ReLU())
    ],
    ("GELU", "Gelu", (), (X,)),
    ("GELU", "Gelu", (False,), (X,)),
    ("LayerNorm", "LayerNorm", ([8],), (X,)),
    ("LayerNorm", "LayerNorm", ((2, 8), 1, 1, "normal", 0.5, 0.5, ms.float32), (X,)),
    ("LayerNorm", "LayerNorm", ((8,), np.int64(1), np.int64(-1), WEIGHT, BIAS), (X,)),
    ("LayerNorm", "LayerNorm", ((8,), -1, 2, "ones", "zeros", np.float32(0.5)), (X,)),
    ("LayerNorm", "LayerNorm", ((8,), -1, -1, "ones", "zeros", ms.Tensor(0.5)), (X,)),
    (ATTENTION, None, (8, 2), (X, X, X)),
    (ATTENTION, None, (8, np.int64(2), 0), (X, X, X, PADDING, 1, FUTURE, 0)),
    (ATTENTION, None, (8, 2, np.float32(0)), (X[:, 0], X[:, 1], X[:, 1], SCORES[1], True, SCORES)),
    (ATTENTION, "AttentionSBHD", (8, 2, False), (X, X, X, None, 0, FUTURE.astype(ms.uint8))),
    (ATTENTION, "AttentionSBHD", (8, 2, ms.Tensor(0.0)), (X, X, X, None, False, SCORES.half())),
    (
        ATTENTION,
        "AttentionBSHD",
        (8, 2, 0.0, False, 1, 1, 5, 7, np.True_, ms.float32),
        (X, KEY, VALUE, None, False),
    ),
    (LAYER, "AttentionSBHD", (8, 2), (X,)),
    (LAYER, "AttentionSBHD", (8, np.int64(2), 16, 0, ms.ops.relu), (X, FUTURE, PADDING)),
    (LAYER, "AttentionSBHD", (8, 2, 16, 0.0, ms.ops.gelu, ms.Tensor(0.5)), (X[:, 0], SCORES)),
    (LAYER, "AttentionBSHD", (8, 2, 16, 0.0, "gelu", np.float32(0.5), 1, 1, ms.float32), (X,)),
]


def for_stock(setting):
    """The twins follow MindSpore 2.10. An older one takes only Python's own numbers."""
    is_older = tuple(map(int, ms.__version__.split(".")[:2])) < (2, 10)
    return setting.item() if is_older and getattr(setting, "shape", None) == () else setting


@each_way
@pytest.mark.parametrize(("name", "kernel", "settings", "inputs"), CELLS)
def test_cells(route, call, name, kernel, settings, inputs):
    stock = getattr(ms.nn, name)(*map(for_stock, settings))
    ours = call(getattr(msf.nn, name), settings, type(stock).__init__)
    for cell in (ours, stock):
        randomized(cell, np.random.default_rng(0))
    assert list(ours.parameters_dict()) == list(stock.parameters_dict())
    with route.running(*filter(None, [kernel])):
        assert_same(call(ours, inputs, stock.construct), stock(*inputs))


def test_attention_refuses_integers_as_stock_does():
    x = X.astype(ms.int32)
    with pytest.raises(TypeError, match="query must be a float Tensor"):
        msf.nn.MultiheadAttention(8, 2)(x, x, x)
