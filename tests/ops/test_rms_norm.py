import math

import mindspore as ms
import numpy as np
import pytest

from mindspore_fused import ops
from mindspore_fused._catalog.rms_norm import inverse_rms, rms_norm
from mindspore_fused._runtime.private_apis import pynative_executor
from tests.dynamic import with_dynamic_shapes
from tests.numeric import FLOATS, assert_all_close, assert_close, exact, gradients, normal, tensor


def gradient_scales(x):
    return [4 * inverse_rms(x).max(), 2 * math.sqrt(x.size / x.shape[-1])]


def check(backend, shape, dtype, gamma_dtype, axes=1):
    rng = np.random.default_rng(0)
    x, dy = normal(rng, shape, dtype, mean=1, std=2), normal(rng, shape, dtype)
    gamma, drstd = normal(rng, shape[-axes:], gamma_dtype), normal(rng, shape[:-axes] + (1,) * axes)
    rows = exact(x).reshape(-1, gamma.size)
    want, backward = rms_norm(rows, exact(gamma).ravel())
    dx, dgamma = backward(exact(dy).reshape(rows.shape), exact(drstd).reshape(-1, 1))
    with backend.running("RmsNorm", "RmsNormGrad"):
        y, rstd = ops.rms_norm(x, gamma)
        assert (y.dtype, rstd.dtype) == (dtype, ms.float32)
        assert_all_close([y, rstd], [want.reshape(shape), inverse_rms(rows).reshape(drstd.shape)])
        got = gradients(ops.rms_norm, [x, gamma], (dy, drstd))
        assert_all_close(
            got, [dx.reshape(shape), dgamma.reshape(gamma.shape)], gradient_scales(rows)
        )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(3, 1), (7,), (2, 3, 320), (3, 8192), (2, 8193)], ids=str)
def test_widths(backend, shape, dtype):
    check(backend, shape, dtype, dtype if shape[-1] % 2 else ms.float32)


@pytest.mark.parametrize("axes", [2, 3])
def test_several_axes(backend, axes):
    check(backend, (3, 4, 6), ms.float32, ms.float32, axes)


@pytest.mark.parametrize("width", [1000, 999])
def test_results_that_bypass_the_cache(cpu_backend, width):
    check(cpu_backend, (2200, width), ms.float32, ms.float32)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("has_weight", [False, True])
def test_residual(backend, dtype, has_weight):
    rng = np.random.default_rng(0)
    x, residual, dy, dsum = (normal(rng, (2, 3, 72), dtype) for _ in range(4))
    weight = normal(rng, 72) if has_weight else None
    with backend.running("ResidualRmsNorm", "RmsNormGrad" if has_weight else "BareRmsNormGrad"):
        y, total = ops.residual_rms_norm(x, residual, weight)
        assert y.dtype == total.dtype == dtype
        assert_close(total, exact(x) + exact(residual))
        want, backward = rms_norm(*exact([total, weight]))
        assert_close(y, want)
        dx, dweight = backward(exact(dy))
        got = gradients(ops.residual_rms_norm, [x, residual, weight], (dy, dsum))
        assert_all_close(got, [dx + exact(dsum), dx + exact(dsum), dweight])


def test_float32_residual_beside_a_half_input(route):
    with route.running("ResidualRmsNorm"):
        _, total = ops.residual_rms_norm(tensor([1, 2], ms.float16), tensor([1e-4, 1e5]))
        assert_close(total, [1.0001, 100002], scale=0)


def test_squares_past_float16(backend):
    with backend.running("RmsNorm"):
        y, _ = ops.rms_norm(tensor([300, 400], ms.float16), tensor([1, 1], ms.float16))
        np.testing.assert_allclose(exact(y), [0.8485, 1.1314], atol=5e-4)


def test_weight_of_zero_gets_its_gradient(backend):
    with backend.running("RmsNormGrad"):
        dweight = ms.grad(lambda w: ops.rms_norm(tensor([3, 4]), w)[0])(tensor([0, 1]))
        np.testing.assert_allclose(exact(dweight), [0.8485, 1.1314], atol=1e-4)


def test_nan_fills_its_row_and_no_other(backend):
    x = np.ones((3, 13))
    x[1, 0] = np.nan
    with backend.running("RmsNorm"):
        y, rstd = exact(ops.rms_norm(tensor(x), tensor(np.ones(13))))
    assert np.isnan(y[1]).all()
    assert np.isnan(rstd).ravel().tolist() == [False, True, False]
    assert np.isfinite(y[::2]).all()


@pytest.mark.parametrize("shape", [(0, 5), (3, 0)], ids=str)
def test_empty(backend, shape):
    x, gamma = tensor(np.zeros(shape)), tensor(np.ones(shape[1]))
    with backend.running("RmsNorm", "RmsNormGrad"):
        y, rstd = ops.rms_norm(x, gamma)
        assert (y.shape, rstd.shape) == (shape, (shape[0], 1))
        assert np.isnan(exact(rstd)).all()
        _, dgamma = gradients(lambda x, gamma: ops.rms_norm(x, gamma)[0], [x, gamma], x)
        assert_close(dgamma, np.zeros(shape[1]))
        pynative_executor.sync()  # Reading an empty result waits for no launch.


@pytest.mark.parametrize("knows_ranks", [True, False])
def test_dynamic_shapes(route, knows_ranks):
    def twice(x, gamma):
        return ops.residual_rms_norm(ops.rms_norm(x, gamma)[0], x)[0]

    rng = np.random.default_rng(0)
    x, dy, gamma = normal(rng, (2, 3, 8)), normal(rng, (2, 3, 8)), normal(rng, 8)
    inner, first = rms_norm(exact(x), exact(gamma))
    want, second = rms_norm(inner + exact(x))
    dsum = second(exact(dy))[0]
    dx, dgamma = first(dsum)
    with route.running("RmsNormGrad", "BareRmsNormGrad"):
        got = with_dynamic_shapes(twice, dy, x, gamma, knows_ranks=knows_ranks)
        assert_all_close(got, [want, dx + dsum, dgamma])


X, ROW = tensor(np.ones((2, 4))), tensor(np.ones(4))


@pytest.mark.parametrize(
    ("error", "named", "call"),
    [
        (ValueError, "gamma", lambda: ops.rms_norm(X, ROW[:2])),
        (ValueError, "gamma", lambda: ops.rms_norm(ROW, X)),
        (ValueError, "gamma", lambda: ops.rms_norm(X, tensor(1))),
        (TypeError, "gamma", lambda: ops.rms_norm(X, None)),
        (ValueError, "epsilon", lambda: ops.rms_norm(X, ROW, -1.0)),
        (ValueError, "input", lambda: ops.residual_rms_norm(tensor(1), tensor(1))),
        (ValueError, "residual", lambda: ops.residual_rms_norm(X, ROW)),
        (ValueError, "weight", lambda: ops.residual_rms_norm(X, X, X)),
    ],
)
def test_bad_arguments(route, error, named, call):
    with route.selected(), pytest.raises(error, match=f"^{named}"):
        call()
