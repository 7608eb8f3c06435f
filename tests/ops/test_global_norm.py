import mindspore as ms
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindspore_fused import ops, use_backend
from mindspore_fused._catalog.global_norm import global_norm
from tests.numeric import (
    FLOATS,
    assert_all_close,
    assert_close,
    exact,
    floats,
    generators,
    gradients,
    normal,
    tensor,
)
from tests.ops.test_ema import sizes
from tests.ops.test_modes import dynamic, fresh


def check(backend, x):
    with backend.running("GlobalNorm"):
        norm = ops.global_norm(x)
        assert norm.dtype == ms.float32
        assert_close(norm, global_norm(exact(x)))


@given(st.lists(st.tuples(sizes, floats), min_size=1, max_size=6), generators)
def test_global_norm(backend, specs, rng):
    check(backend, [normal(rng, *spec) for spec in specs])


def test_2000_mixed_tensors(backend):
    count = 2000 if backend.is_native else 111  # test_clip.py gives the fallback 2,000.
    rng = np.random.default_rng(0)
    check(backend, [normal(rng, i % 37, FLOATS[i % 3]) for i in range(count)])


def test_ten_million_values(backend):
    check(backend, [normal(np.random.default_rng(0), 10**7)])


def test_norm_beyond_float16(backend):
    check(backend, [tensor([6e4, 6e4], ms.float16)])


@pytest.mark.parametrize("scale", [1e25, 1e-25])
def test_squares_beyond_float32(cpu_backend, scale):
    check(cpu_backend, [tensor([3 * scale]), tensor([4 * scale])])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_divergence_is_not_hidden(backend, value):
    with backend.running("GlobalNorm"):
        np.testing.assert_equal(exact(ops.global_norm([tensor([1]), tensor([-value])])), value)


def test_float64_gives_float32():
    with use_backend("auto"):
        norm = ops.global_norm([tensor([3e25, 4e25], ms.float64)])
    assert norm.dtype == ms.float32
    assert_close(norm, 5e25)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("scale", [1, 0])
def test_gradient(backend, dtype, scale):
    def norm(a, b):
        return ops.global_norm([a, b])

    with backend.running("GlobalNorm"):
        got = gradients(norm, [tensor([3 * scale], dtype), tensor(4 * scale)], tensor(2))
        assert_all_close(got, [[1.2 * scale], 1.6 * scale])


def two_lengths(a, b):
    return ops.global_norm((a * 2, b, b)) + ops.global_norm((a,))


def gradient_of_two_lengths(a, b):
    return ms.grad(two_lengths, (0, 1))(a, b)


@pytest.mark.parametrize("is_inside", [True, False], ids=["compiled grad", "grad of compiled"])
def test_gradient_in_every_mode(binding, compiled, is_inside):
    if is_inside:
        run = compiled(fresh(gradient_of_two_lengths))
    else:
        run = ms.grad(compiled(fresh(two_lengths)), (0, 1))
    with binding.running("GlobalNorm"):
        assert_all_close(run(tensor(0.5), tensor([2])), [2 / 3 + 1, [4 / 3]])


def test_dynamic_shapes(binding, mode):
    class Norm(ms.nn.Cell):
        def construct(self, a, b):
            return ops.global_norm((a, b))

    cell, rng = Norm(), np.random.default_rng(0)
    with binding.running("GlobalNorm"):
        cell.set_inputs(dynamic(None), dynamic(None, 3))
        for n in (2, 50000):
            x = [normal(rng, n), normal(rng, (n + 1, 3))]
            assert_close(cell(*x), global_norm(exact(x)))


def test_empty_list():
    with pytest.raises(ValueError, match="x must hold at least one"):
        ops.global_norm([])


def test_gradient_of_a_tiny_norm(cpu_backend):
    with cpu_backend.running("GlobalNorm"):
        (got,) = gradients(lambda x: ops.global_norm([x]), [tensor([3e-30, 4e-30])], tensor(1e10))
        assert_close(got, [6e9, 8e9])


def test_list_of_dynamic_length():
    @ms.jit
    def norm(x):
        return ops.global_norm(x)

    with pytest.raises(TypeError, match="length is dynamic"):
        norm(ms.mutable((tensor([3]), tensor([4])), True))
