import mindspore as ms
import numpy as np
import pytest

from mindspore_fused import ops
from mindspore_fused._catalog.dense import ACTIVATIONS
from mindspore_fused._catalog.gated import gated_activation, swiglu
from mindspore_fused._runtime.private_apis import pynative_executor
from tests.dynamic import with_dynamic_shapes
from tests.numeric import FLOATS, assert_all_close, assert_close, exact, gradients, normal, tensor


def check_gated(backend, shape, dtype, activation):
    def gated(gate, up):
        return ops.gated_activation(gate, up, activation)

    rng = np.random.default_rng(0)
    gate, up, dy = (normal(rng, shape, dtype, std=2) for _ in range(3))
    want, backward = gated_activation(exact(gate), exact(up), activation)
    with backend.running("GatedActivation", "GatedActivationGrad"):
        y = gated(gate, up)
        assert y.dtype == dtype
        assert_all_close([y, *gradients(gated, [gate, up], dy)], [want, *backward(exact(dy))])
        pynative_executor.sync()  # Reading an empty result waits for no launch.


def check_swiglu(backend, shape, dtype, dim):
    rng = np.random.default_rng(0)
    x = normal(rng, shape, dtype, std=2)
    want, backward = swiglu(exact(x), dim)
    dy = normal(rng, want.shape, dtype)
    with backend.running("Swiglu", "SwigluGrad"):
        y = ops.swiglu(x, dim)
        assert y.dtype == dtype
        (dx,) = gradients(lambda x: ops.swiglu(x, dim), [x], dy)
        assert_all_close([y, dx], [want, *backward(exact(dy))])
        pynative_executor.sync()  # Reading an empty result waits for no launch.


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(backend, activation, dtype):
    check_gated(backend, (3, 200), dtype, activation)


@pytest.mark.parametrize("shape", [(), (7,), (2, 3, 701), (0, 4)], ids=str)
def test_shapes(backend, shape):
    check_gated(backend, shape, ms.float32, "silu")


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("shape", "dim"), [((2,), 0), ((2, 3, 48), -1), ((3, 8210), 1), ((4, 3), 0), ((3, 4, 8), -2)]
)
def test_swiglu(backend, shape, dim, dtype):
    check_swiglu(backend, shape, dtype, dim)


@pytest.mark.parametrize(("shape", "dim"), [((0, 4), -1), ((3, 0), -1), ((0, 4, 3), 1)])
def test_empty_swiglu(backend, shape, dim):
    check_swiglu(backend, shape, ms.float32, dim)


@pytest.mark.parametrize("width", [1000, 999])
def test_results_that_bypass_the_cache(cpu_backend, width):
    check_swiglu(cpu_backend, (2101, 2 * width), ms.float32, -1)


def test_saturated_gates(backend):
    gate, up = tensor([-100, 100, -np.inf, -3e38, 1e30]), tensor([2] * 5)
    with backend.running("GatedActivation", "GatedActivationGrad"):
        assert_close(ops.gated_activation(gate, up), [0, 200, 0, 0, 2e30], scale=1e-20)
        assert_close(ms.grad(ops.gated_activation)(gate, up), [0, 2, 0, 0, 2], scale=1e-20)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_stays_in_its_place(backend, activation):
    with backend.running("GatedActivation"):
        y = ops.gated_activation(tensor([np.nan, 1, -1]), tensor([1, 1, np.nan]), activation)
        assert np.isnan(exact(y)).tolist() == [True, False, True]


def test_mixed_dtypes_give_float32(route):
    with route.running("GatedActivation"):
        y = ops.gated_activation(tensor([2], ms.float16), tensor([1e5]), "relu")
        assert_close(y, [2e5])


@pytest.mark.parametrize(("dim", "knows_ranks"), [(-1, True), (-1, False), (1, True)])
def test_dynamic_shapes(route, dim, knows_ranks):
    def chain(x, up):
        return ops.gated_activation(ops.swiglu(x, dim), up, "gelu")

    rng = np.random.default_rng(0)
    x = normal(rng, (3, 4, 6))
    gate, first = swiglu(exact(x), dim)
    up, dy = normal(rng, gate.shape), normal(rng, gate.shape)
    want, second = gated_activation(gate, exact(up), "gelu")
    dgate, dup = second(exact(dy))
    with route.running("SwigluGrad", "GatedActivationGrad"):
        got = with_dynamic_shapes(chain, dy, x, up, knows_ranks=knows_ranks)
        assert_all_close(got, [want, *first(dgate), dup])


X = tensor(np.ones((3, 4)))


@pytest.mark.parametrize(
    ("error", "named", "call"),
    [
        (ValueError, "up", lambda: ops.gated_activation(X, X[0])),
        (ValueError, "activation", lambda: ops.gated_activation(X, X, "tanh")),
        (ValueError, "activation", lambda: ops.gated_activation(X, X, None)),
        (ValueError, "input must have an even size", lambda: ops.swiglu(X, 0)),
        (ValueError, "dim is 2", lambda: ops.swiglu(X, 2)),
        (ValueError, "dim is -1", lambda: ops.swiglu(tensor(1))),
        (TypeError, "dim", lambda: ops.swiglu(X, 1.0)),
    ],
)
def test_bad_arguments(route, error, named, call):
    with route.selected(), pytest.raises(error, match=f"^{named}"):
        call()
