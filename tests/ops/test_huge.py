"""Offsets past 32 bits. Only the end of each tensor has memory of its own, and is checked."""

import numpy as np
import pytest

from mindspore_fused import _reference as reference
from tests.backends import HUGE_BACKENDS
from tests.raw import huge_zeros, launch

PAST_INT32 = (2**31 + 24,)
PAST_UINT32 = (2**22 + 2048, 1024)  # The last row falls to the last block of a GPU kernel.
ROW = np.random.default_rng(0).normal(size=1024).astype(np.float16)
EXACT_ROW = ROW.astype(np.float64)


@pytest.fixture(params=HUGE_BACKENDS, ids=lambda target: target.name)
def run(request):
    def run(kernel, *args):
        assert launch(request.param.backend.library, kernel, *args) == 0

    with request.param.ends_only():
        yield run


def ending_in(value, shape):
    array = huge_zeros(shape, np.float16)
    array[-1] = value
    return array


def workspace():
    return np.zeros(2**22, np.float32)


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=2**-10, atol=1e-5)


def test_ema(run):
    shadow = ending_in(1, PAST_INT32)
    run("EmaUpdate", shadow, ending_in(3, PAST_INT32), 0.5, workspace())
    assert shadow[-1] == 2


def test_lars(run):
    w, g, v = ending_in(4, PAST_INT32), ending_in(2, PAST_INT32), ending_in(0, PAST_INT32)
    settings = (1.0, 0.0, 0.0, 0.0, 0.25, 0.0, 1.0, 0)
    run("LarsUpdate", np.ones(1, np.float32), w, g, v, *settings, workspace())
    assert (w[-1], v[-1]) == (3, 1)


def test_clip(run):
    x, y = ending_in(8, PAST_INT32), ending_in(0, PAST_INT32)
    run("ClipByGlobalNorm", np.zeros(1, np.int8), x, 2.0, y, workspace())
    assert y[-1] == 2


def test_layer_norm(run):
    x, y, dx = ending_in(ROW, PAST_UINT32), ending_in(0, PAST_UINT32), ending_in(0, PAST_UINT32)
    want, backward = reference.layer_norm(EXACT_ROW)
    run("LayerNorm", x, None, None, 1e-5, y)
    assert_close(y[-1], want)
    dweight, dbias = np.zeros((2, 1024), np.float32)
    dy = ending_in(ROW[::-1], PAST_UINT32)
    run("LayerNormGrad", x, dy, None, None, 1e-5, dx, dweight, dbias, workspace())
    assert_close(dx[-1], backward(EXACT_ROW[::-1])[0])
    assert_close(dbias[-1], ROW[0])


def test_gelu(run):
    shape = (2**21 + 1, 1024)
    x, y = ending_in(ROW, shape), ending_in(0, shape)
    want, backward = reference.gelu(EXACT_ROW)
    run("Gelu", x, None, 0, y)
    assert_close(y[-1], want)
    run("GeluGrad", x, x, 0, y)
    assert_close(y[-1], backward(EXACT_ROW)[0])


def test_attention(run):
    """The last head starts past 2**31 elements, and falls to the last of 24 cube cores."""
    shape = (24 * 171, 1, 2**12, 128)
    k, v = ending_in(0, shape), ending_in(ROW[:128], shape)
    q, out = np.zeros((2, shape[0], 1, 1, 128), np.float16)
    run("AttentionBHSD", q, k, v, None, None, None, 0, out, np.zeros((shape[0], 2), np.float32))
    assert_close(out[-1, 0, 0], ROW[:128])
