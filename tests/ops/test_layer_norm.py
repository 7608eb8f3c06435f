import math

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

shapes = st.builds(
    lambda rows, width: (*rows, width), st.lists(st.integers(1, 9), max_size=2), st.integers(3, 300)
)
affines = st.sampled_from(["absent", "same", "float32"])


def affine(rng, kind, width, dtype):
    return None if kind == "absent" else normal(rng, width, dtype if kind == "same" else ms.float32)


def grad_kernel(weight):
    return "LayerNormGrad" if weight is None else "AffineLayerNormGrad"


def gradient_scales(x, eps=1e-5):
    over_rows = 2 * math.sqrt(x.size / x.shape[-1])
    return [2 / np.sqrt(x.var(-1).min() + eps), over_rows, over_rows]


def check(backend, rng, shape, dtype, weight_kind="float32", bias_kind="float32"):
    x, dy = normal(rng, shape, dtype, mean=3, std=2), normal(rng, shape, dtype)
    inputs = [x, *(affine(rng, kind, shape[-1], dtype) for kind in (weight_kind, bias_kind))]
    want, backward = reference.layer_norm(*exact(inputs))

    def layer_norm(x, weight, bias):
        return ops.layer_norm(x, shape[-1:], weight, bias)

    with backend.running("LayerNorm", grad_kernel(inputs[1])):
        y = layer_norm(*inputs)
        assert y.dtype == dtype
        assert_close(y, want, scale=2)
        got = gradients(layer_norm, inputs, dy)
        assert_all_close(got, backward(exact(dy)), gradient_scales(exact(x)))
        assert [g.dtype for g in got if g is not None] == [t.dtype for t in inputs if t is not None]


@given(shapes, floats, affines, affines, generators)
def test_layer_norm(backend, shape, dtype, weight, bias, rng):
    check(backend, rng, shape, dtype, weight, bias)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("width", [1, 7, 320, 1024, 3584, 8192, 8193, 40000])
def test_widths(backend, width, dtype):
    check(backend, np.random.default_rng(width), (3, width), dtype)


def test_many_rows(backend):
    check(backend, np.random.default_rng(0), (1100, 72), ms.float32)


@pytest.mark.parametrize(
    ("width", "dtype"), [(1000, ms.float32), (999, ms.float32), (2008, ms.float16)]
)
def test_results_that_bypass_the_cache(cpu_backend, width, dtype):
    check(cpu_backend, np.random.default_rng(0), (2200, width), dtype)


def test_last_of_65536_rows(backend):
    x = normal(np.random.default_rng(0), (65536, 4))
    with backend.running("LayerNorm"):
        assert_close(ops.layer_norm(x, 4), reference.layer_norm(exact(x))[0])


@given(shapes, floats, affines, affines, generators)
def test_residual_layer_norm(backend, shape, dtype, weight_kind, bias_kind, rng):
    x, residual, dy, dsum = (normal(rng, shape, dtype) for _ in range(4))
    weight, bias = (affine(rng, kind, shape[-1], dtype) for kind in (weight_kind, bias_kind))
    with backend.running("ResidualLayerNorm", grad_kernel(weight)):
        y, total = ops.residual_layer_norm(x, residual, weight, bias)
        assert y.dtype == total.dtype == dtype
        assert_close(total, exact(x) + exact(residual))
        want, backward = reference.layer_norm(*exact([total, weight, bias]))
        assert_close(y, want, scale=2)

        got = gradients(ops.residual_layer_norm, [x, residual, weight, bias], (dy, dsum))
        dx, *dparameters = backward(exact(dy))
        scale, *scales = gradient_scales(exact(total))
        assert_all_close(got[2:], dparameters, scales)
        assert_all_close(got[:2], [dx + exact(dsum)] * 2, [1, 1], 4e-6 * scale)


def test_float32_residual_beside_a_half_input(backend):
    with backend.running("ResidualLayerNorm"):
        _, total = ops.residual_layer_norm(tensor([1, 2], ms.float16), tensor([1e-4, 1e5]))
        assert_close(total, [1.0001, 100002], scale=0)


def test_several_axes(backend):
    rng = np.random.default_rng(0)
    x, weight, bias = normal(rng, (2, 3, 4, 5)), normal(rng, (4, 5)), normal(rng, (4, 5))
    flat = [exact(x).reshape(6, 20), exact(weight).ravel(), exact(bias).ravel()]
    with backend.running("LayerNorm"):
        y = ops.layer_norm(x, [4, 5], weight, bias)
        assert_close(y, reference.layer_norm(*flat)[0].reshape(x.shape))


def test_large_mean(backend):
    with backend.running("LayerNorm"):
        y = exact(ops.layer_norm(tensor([40000, 40001, 40002, 40003]), 4))
    np.testing.assert_allclose(y, [-1.341635, -0.447212, 0.447212, 1.341635], atol=1e-6)


def test_mean_far_above_the_spread(backend):
    x = normal(np.random.default_rng(0), (4, 777), mean=1e4)
    with backend.running("LayerNorm"):
        assert_close(ops.layer_norm(x, 777), reference.layer_norm(exact(x))[0])


@pytest.mark.parametrize("width", [8, 777])
def test_constant_half_row_with_tiny_eps(backend, width):
    x = tensor(np.full((2, width), 3.14), ms.float16)
    with backend.running("LayerNorm"):
        assert not exact(ops.layer_norm(x, width, eps=1e-12)).any()


@pytest.mark.parametrize("width", [1, 3, 777, 8193])
def test_constant_rows_give_exactly_the_bias(backend, width):
    rng = np.random.default_rng(0)
    x, dy = tensor(np.repeat(rng.normal(0, 100, (8, 1)), width, 1)), normal(rng, (8, width))
    weight, bias = normal(rng, width), normal(rng, width)

    def layer_norm(weight):
        return ops.layer_norm(x, width, weight, bias, 1e-12)

    with backend.running("LayerNorm", "AffineLayerNormGrad"):
        assert (exact(layer_norm(weight)) == exact(bias)).all()
        assert not exact(gradients(layer_norm, [weight], dy)[0]).any()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_width_one_passes_no_gradient(backend, dtype):
    rng = np.random.default_rng(0)
    x, residual, dy, dsum = (normal(rng, (40, 1), dtype) for _ in range(4))
    weight = tensor([1.1])

    def plain(x):
        return ops.layer_norm(x, 1, weight, None, 1e-12)

    def after_a_sum(x):
        return ops.residual_layer_norm(x, residual, weight, None, 1e-12)

    with backend.running("LayerNorm", "ResidualLayerNorm", "AffineLayerNormGrad"):
        assert not exact(gradients(plain, [x], dy)[0]).any()
        assert (exact(gradients(after_a_sum, [x], (dy, dsum))[0]) == exact(dsum)).all()


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_nan_stays_in_its_row(backend, poison):
    x = np.random.default_rng(0).normal(size=(5, 13))
    x[2, 0] = poison
    with backend.running("LayerNorm"):
        y = exact(ops.layer_norm(tensor(x), 13))
    assert np.isnan(y[2]).all()
    assert np.isfinite(np.delete(y, 2, 0)).all()


def test_no_rows(backend):
    x, weight = tensor(np.zeros((0, 5))), tensor(np.ones(5))
    with backend.running("AffineLayerNormGrad"):
        assert ops.layer_norm(x, 5, weight).shape == (0, 5)
        _, dweight = gradients(lambda x, w: ops.layer_norm(x, 5, w), [x, weight], x)
        assert_close(dweight, np.zeros(5))
