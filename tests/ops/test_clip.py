import mindspore as ms
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindspore_fused import ops
from tests import reference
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
from tests.ops.test_modes import fresh


def check(backend, x, limit, wrap=float):
    before = exact(x)
    with backend.running("ClipByGlobalNorm"):
        clipped = ops.clip_by_global_norm(x, wrap(limit))
        assert type(clipped) is tuple
        assert [t.dtype for t in clipped] == [t.dtype for t in x]
        assert_all_close(clipped, reference.clip_by_global_norm(before, limit))
    assert all(map(np.array_equal, exact(x), before))


@given(
    st.lists(st.tuples(sizes, floats), max_size=6),
    st.sampled_from([0.5, 8.0, 1024.0]),
    st.sampled_from([float, tensor]),
    generators,
)
def test_clip(backend, specs, limit, wrap, rng):
    check(backend, [normal(rng, *spec) for spec in [*specs, (3, ms.float32)]], limit, wrap)


def test_2000_mixed_tensors(backend):
    rng = np.random.default_rng(0)
    check(backend, [normal(rng, i % 37, FLOATS[i % 3]) for i in range(2000)], 1.0)


def test_half_whose_squares_overflow(backend):
    with backend.running("ClipByGlobalNorm"):
        assert_close(ops.clip_by_global_norm([tensor([300, 400], ms.float16)])[0], [0.6, 0.8])


def test_float32_whose_squares_overflow(cpu_backend):
    """Other backends square in float32, and are documented to hold for norms below 1e19."""
    with cpu_backend.running("ClipByGlobalNorm"):
        assert_close(ops.clip_by_global_norm([tensor([3e25, 4e25])])[0], [0.6, 0.8])


def test_norm_of_ten_million_values(backend):
    x = normal(np.random.default_rng(0), 10**7)
    with backend.running("ClipByGlobalNorm"):
        norm = np.linalg.norm(exact(ops.clip_by_global_norm([x])[0]))
    assert norm == pytest.approx(1, rel=1e-6)


def test_zeros(backend):
    check(backend, [tensor([0, 0])], 1.0)


def test_nan_is_not_hidden(backend):
    with backend.running("ClipByGlobalNorm"):
        assert np.isnan(exact(ops.clip_by_global_norm([tensor([1]), tensor([np.nan])]))).all()


@pytest.mark.parametrize(("limit", "want"), [(1.0, [0.128, -0.096]), (10.0, [1, 0])])
def test_gradient(backend, limit, want):
    def clip(a, b):
        return ops.clip_by_global_norm([a, b], limit)

    with backend.running("ClipByGlobalNorm"):
        got = gradients(clip, [tensor([3]), tensor([4])], (tensor([1]), tensor([0])))
        np.testing.assert_allclose(np.ravel(exact(got)), want, atol=1e-7)


def clipped_sum(x, limit):
    return ops.clip_by_global_norm((x,), limit)[0].sum()


def gradient_of_clipped_sum(x, limit):
    return ms.value_and_grad(clipped_sum, (0, 1))(x, limit)


def test_gradient_in_every_mode(binding, compiled, capfd):
    with binding.running("ClipByGlobalNorm"):
        value, got = compiled(fresh(gradient_of_clipped_sum))(tensor([3, 4]), tensor(1))
        assert_close(value, 1.4)
        assert_all_close(got, [[0.032, -0.024], 1.4], [1, 1])
    assert "[ERROR]" not in capfd.readouterr().err


def test_norm_beyond_float32(cpu_backend):
    with cpu_backend.running("ClipByGlobalNorm"):
        assert_close(ops.clip_by_global_norm([tensor([3e38] * 4)], 1000.0)[0], [500] * 4)


INT_LIMIT = tensor(2, ms.int32)


def stock_forms(clip, g):
    return (
        clip(g),
        clip(g, 2),
        clip((g,), INT_LIMIT),
        clip((g,), 1.0, None),
        clip(x=(g, g), clip_norm=2.0, use_norm=None),
        clip([g], use_norm=None),
    )


@pytest.fixture(scope="module")
def stock_results():
    """In PyNative. A graph refuses stock a bare Tensor."""
    return stock_forms(ms.ops.clip_by_global_norm, tensor([3, 4]))


def test_takes_what_stock_takes(route, compiled, stock_results):
    def ours(g):
        return stock_forms(ops.clip_by_global_norm, g)

    g = tensor([3, 4])
    with route.running("ClipByGlobalNorm"):
        for got, want in zip(compiled(ours)(g), stock_results):
            assert isinstance(got, ms.Tensor) == isinstance(want, ms.Tensor)
            np.testing.assert_allclose(exact(got), exact(want), rtol=1e-6)


@pytest.mark.parametrize("wrap", [float, tensor])
def test_an_infinite_limit_is_none(backend, wrap):
    def clip(g):
        return ops.clip_by_global_norm(g, wrap(np.inf))

    g = tensor([3, 4])
    with backend.running("ClipByGlobalNorm"):
        assert_close(clip(g), [3, 4])
        assert_close(gradients(clip, [g], g)[0], [3, 4])
