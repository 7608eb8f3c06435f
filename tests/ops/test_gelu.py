import math
from functools import partial

import mindspore as ms
import numpy as np
import pytest
from hypothesis import example, given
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

FORMS = ["none", "tanh"]
forms = st.sampled_from(FORMS)


@given(st.lists(st.integers(1, 19), max_size=3).map(tuple), floats, forms, generators)
@example((70001,), ms.float32, "none", np.random.default_rng(0))
def test_gelu(backend, shape, dtype, form, rng):
    x, dy = normal(rng, shape, dtype, std=3), normal(rng, shape, dtype)
    want, backward = reference.gelu(exact(x), None, form)
    gelu = partial(ops.gelu, approximate=form)
    with backend.running("Gelu", "GeluGrad"):
        y = gelu(x)
        assert y.dtype == dtype
        assert_close(y, want, scale=1)
        assert_close(gradients(gelu, [x], dy)[0], backward(exact(dy))[0], scale=1)


@given(
    st.lists(st.integers(1, 9), max_size=2),
    st.integers(1, 300),
    floats,
    st.booleans(),
    forms,
    generators,
)
@example([600], 136, ms.bfloat16, True, "none", np.random.default_rng(0))
@example([3], 20001, ms.float32, True, "tanh", np.random.default_rng(0))
def test_bias_gelu(backend, rows, width, dtype, wide_bias, form, rng):
    x, dy = normal(rng, (*rows, width), dtype, std=2), normal(rng, (*rows, width), dtype)
    bias = normal(rng, width, ms.float32 if wide_bias else dtype)
    want, backward = reference.gelu(exact(x), exact(bias), form)
    bias_gelu = partial(ops.bias_gelu, approximate=form)
    with backend.running("Gelu", "BiasGeluGrad"):
        assert_close(bias_gelu(x, bias), want, scale=1)
        scales = [1, math.sqrt(math.prod(rows))]
        assert_all_close(gradients(bias_gelu, [x, bias], dy), backward(exact(dy)), scales)


@pytest.mark.parametrize("form", FORMS)
def test_whole_range_is_accurate(backend, form):
    x = tensor(np.linspace(-15, 15, 20001))
    want, backward = reference.gelu(exact(x), None, form)
    gelu = partial(ops.gelu, approximate=form)
    # The fallback inherits the 2.3e-6 relative error of MindSpore's sigmoid, on a tail of 0.17.
    atol = 2e-7 if backend.is_native else 4e-7
    with backend.running("Gelu", "GeluGrad"):
        np.testing.assert_allclose(exact(gelu(x)), want, rtol=5e-7, atol=atol)
        (slope,) = gradients(gelu, [x], tensor(np.ones(x.shape)))
        np.testing.assert_allclose(exact(slope), backward(1)[0], rtol=0, atol=2e-6)


@pytest.mark.parametrize("form", FORMS)
def test_extremes(backend, form):
    x = tensor([np.inf, -np.inf, -13.24, 21.7, 1e20])
    gelu = partial(ops.gelu, approximate=form)
    with backend.running("Gelu", "GeluGrad"):
        assert_close(gelu(x), [np.inf, 0, 0, 21.7, 1e20], scale=1e-30)
        assert_close(gradients(gelu, [x], tensor(np.ones(5)))[0], [1, 0, 0, 1, 1], scale=1e-30)


@pytest.mark.parametrize("form", FORMS)
def test_exact_at_zero_and_in_the_tails(backend, form):
    x = tensor([-np.inf, -20, 0, 20, np.inf])
    gelu = partial(ops.gelu, approximate=form)
    with backend.running("Gelu", "GeluGrad"):
        assert exact(gelu(x)).tolist() == [0, 0, 0, 20, np.inf]
        assert exact(gradients(gelu, [x], tensor(np.ones(5)))[0]).tolist() == [0, 0, 0.5, 1, 1]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_nan_stays_in_its_place(backend, form, dtype):
    x = tensor([1, np.nan, -1], dtype)
    with backend.running("Gelu"):
        assert list(np.isnan(exact(ops.gelu(x, approximate=form)))) == [False, True, False]


def test_no_rows(backend):
    x, bias = tensor(np.zeros((0, 5))), tensor(np.ones(5))
    with backend.running("BiasGeluGrad"):
        assert ops.bias_gelu(x, bias).shape == (0, 5)
        assert_close(gradients(ops.bias_gelu, [x, bias], x)[1], np.zeros(5))
