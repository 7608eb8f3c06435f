import itertools

import mindspore as ms
import numpy as np
import pytest

from mindspore_fused import ops
from mindspore_fused._catalog.rotary import MODES, rotary
from mindspore_fused._runtime.private_apis import pynative_executor
from tests.backends import BEST_CPU
from tests.dynamic import with_dynamic_shapes
from tests.numeric import FLOATS, assert_all_close, assert_close, exact, gradients, normal, tensor

KERNELS = "Rotary", "RotaryGrad", "RotaryTableGrad"


def case(shape, table_rows, mode, dtype=ms.float32, table_dtype=ms.float32):
    """The function, its inputs, the gradient of its result, and the right results."""

    def rotate(x, cos, sin):
        return ops.rotary_position_embedding(x, cos, sin, mode)

    rng = np.random.default_rng(0)
    x, dy = normal(rng, shape, dtype), normal(rng, shape, dtype)
    inputs = [x, *(normal(rng, (*table_rows, shape[3]), table_dtype) for _ in range(2))]
    want, backward = rotary(*exact(inputs), mode)
    return rotate, inputs, dy, [want, *backward(exact(dy))]


def check(backend, *args):
    rotate, inputs, dy, want = case(*args)
    with backend.running(*KERNELS):
        y = rotate(*inputs)
        assert y.dtype == dy.dtype
        assert_all_close([y, *gradients(rotate, inputs, dy)], want)
        pynative_executor.sync()  # Reading an empty result waits for no launch.


@pytest.mark.parametrize("table_rows", list(itertools.product((1, 2), (1, 3), (1, 5))), ids=str)
def test_every_broadcast(backend, table_rows):
    check(backend, (2, 3, 5, 8), table_rows, 0)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("size", [2, 26, 64, 80])
def test_head_sizes(backend, size, dtype, mode):
    check(backend, (2, 3, 2, size), (1, 3, 1), mode, dtype, ms.float32 if size > 64 else dtype)


def test_tasks_that_start_inside_an_axis(cpu_backend):
    check(cpu_backend, (3, 7, 101, 64), (3, 1, 101), 0)


@pytest.mark.parametrize(
    ("shape", "table_rows"), [((0, 3, 2, 4), (1, 3, 1)), ((2, 0, 2, 4), (1, 0, 1))], ids=str
)
def test_empty(backend, shape, table_rows):
    check(backend, shape, table_rows, 0)


def tables(angles):
    angles = np.repeat(np.reshape(angles, (-1, 1, 1, 1)), 2, -1)
    return tensor(np.cos(angles)), tensor(np.sin(angles))


@pytest.mark.parametrize("mode", MODES)
def test_late_position_in_bfloat16(backend, mode):
    with backend.running("Rotary"):
        y = ops.rotary_position_embedding(tensor([[[[1, 0]]]], ms.bfloat16), *tables(257), mode)
        assert_close(y, [[[[0.8193, -0.5734]]]])


def test_each_sample_has_its_own_positions(backend):
    with backend.running("Rotary"):
        y = ops.rotary_position_embedding(tensor([[[[1, 0]]]] * 2), *tables([0, 1]))
        np.testing.assert_allclose(exact(y)[:, 0, 0], [[1, 0], [0.5403, 0.8415]], atol=1e-4)


def test_constant_tables_cost_no_gradient(compiled):
    if compiled(tables) is tables and not hasattr(tensor(0), "_requires_grad"):
        pytest.skip("this MindSpore does not tell an eager bprop which gradients are wanted")
    rotate, inputs, _, _ = case((2, 3, 2, 8), (1, 3, 1), 0)

    x, cos, sin = inputs

    def of_x(x):
        return rotate(x, cos * 1, sin * 1)

    def gradient(x):
        return ms.grad(of_x)(x)

    want = rotary(*exact(inputs))[1](np.ones(inputs[0].shape))[0]
    before = BEST_CPU.backend.launches("RotaryTableGrad")
    with BEST_CPU.running("RotaryGrad"):
        assert_close(compiled(gradient)(x), want)
    assert BEST_CPU.backend.launches("RotaryTableGrad") == before


def test_transposed_input(route):
    rotate, (x, cos, sin), _, want = case((2, 3, 5, 8), (1, 3, 1), 0)
    with route.running("Rotary"):
        y = rotate(*[t.swapaxes(1, 2) for t in (x, cos, sin)])
        assert_close(y, want[0].swapaxes(1, 2))


@pytest.mark.parametrize("mode", MODES)
def test_dynamic_shapes(route, mode):
    rotate, inputs, dy, want = case((2, 3, 2, 8), (1, 3, 1), mode)
    with route.running(*KERNELS):
        assert_all_close(with_dynamic_shapes(rotate, dy, *inputs), want)


@pytest.mark.parametrize(
    ("error", "named", "shapes", "mode"),
    [
        (ValueError, "x", [(2, 3, 4)] * 3, 0),
        (ValueError, "x", [(1, 2, 3, 5)] * 3, 0),
        (ValueError, "cos", [(1, 2, 3, 4), (3, 4), (3, 4)], 0),
        (ValueError, "cos", [(1, 2, 3, 4), (1, 2, 3, 2), (1, 2, 3, 2)], 0),
        (ValueError, "cos", [(1, 2, 3, 4), (2, 2, 3, 4), (2, 2, 3, 4)], 0),
        (ValueError, "sin", [(1, 2, 3, 4), (1, 2, 1, 4), (1, 1, 3, 4)], 0),
        (ValueError, "mode", [(1, 2, 3, 4)] * 3, 2),
        (TypeError, "mode", [(1, 2, 3, 4)] * 3, "half"),
    ],
)
def test_bad_arguments(route, error, named, shapes, mode):
    with route.selected(), pytest.raises(error, match=f"^{named} "):
        ops.rotary_position_embedding(*[tensor(np.ones(shape)) for shape in shapes], mode)
