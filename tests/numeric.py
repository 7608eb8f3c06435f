"""Moves values between MindSpore and float64 NumPy, and compares them."""

import itertools
from functools import cache

import mindspore as ms
import numpy as np
from hypothesis import strategies as st

FLOATS = [ms.float32, ms.float16, ms.bfloat16]
floats = st.sampled_from(FLOATS)
generators = st.integers(0, 2**16).map(np.random.default_rng)

# Half a unit in the last place: what storing a result may cost.
ROUNDING = {ms.float64: 2.0**-53, ms.float32: 2.0**-24, ms.float16: 2.0**-11, ms.bfloat16: 2.0**-8}
# What computing in float32 may cost, as a share of the values' scale.
ARITHMETIC = 4e-6

_names = (f"p{i}" for i in itertools.count())


@cache
def _numpy_dtype(dtype):
    return ms.Tensor(np.zeros(1), dtype).asnumpy().dtype


def tensor(values, dtype=ms.float32):
    if values is None:
        return None
    return ms.Tensor(np.array(values, _numpy_dtype(dtype)))


def parameter(values, dtype=ms.float32):
    return ms.Parameter(tensor(values, dtype), next(_names))


def normal(rng, shape, dtype=ms.float32, mean=0.0, std=1.0):
    return tensor(rng.normal(mean, std, shape), dtype)


def randomized(cell, rng):
    for p in cell.get_parameters():
        p.set_data(normal(rng, p.shape, std=0.4))
    return cell


def exact(value):
    """A Tensor, or a nest of them, as float64."""
    if isinstance(value, (tuple, list)):
        return [exact(item) for item in value]
    if value is None:
        return None
    return np.zeros(value.shape) if 0 in value.shape else value.asnumpy().astype(np.float64)


def assert_close(got, want, scale=None, arithmetic=ARITHMETIC):
    """`scale` is the size of the terms that were summed. By default it is that of the result."""
    want = np.asarray(want, np.float64)
    assert got.shape == want.shape
    if scale is None:
        scale = np.abs(want[np.isfinite(want)]).max(initial=0)
    subnormal = 2.0**-25 if got.dtype == ms.float16 else 0
    np.testing.assert_allclose(
        exact(got), want, rtol=ROUNDING[got.dtype], atol=arithmetic * scale + subnormal
    )


def gradients(function, inputs, douts):
    """The gradient of each input that is not None, and None for the others."""
    given = [i for i, value in enumerate(inputs) if value is not None]

    def of_given(*values):
        present = dict(zip(given, values))
        return function(*[present.get(i) for i in range(len(inputs))])

    grad = ms.ops.GradOperation(get_all=True, sens_param=True)
    found = dict(zip(given, grad(of_given)(*[inputs[i] for i in given], douts)))
    for i in given:
        assert (found[i].dtype, found[i].shape) == (inputs[i].dtype, inputs[i].shape)
    return [found.get(i) for i in range(len(inputs))]


def assert_all_close(got, want, scales=None, arithmetic=ARITHMETIC):
    assert len(got) == len(want)
    for one, wanted, scale in zip(got, want, scales or [None] * len(got)):
        assert (one is None) == (wanted is None)
        if one is not None:
            assert_close(one, wanted, scale, arithmetic)
