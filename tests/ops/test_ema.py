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
    normal,
    parameter,
    tensor,
)

sizes = st.sampled_from([(), (0,), (3, 0), (2, 5), (32768,), (70001,)]) | st.tuples(
    st.integers(1, 300)
)


def check(backend, rng, specs, decay=0.9, wrap=float):
    shadows = [parameter(rng.normal(size=shape), dtype) for shape, dtype, _ in specs]
    params = [normal(rng, shape, dtype) for shape, _, dtype in specs]
    want = [reference.ema(s, p, decay) for s, p in zip(exact(shadows), exact(params))]
    with backend.running("EmaUpdate"):
        ops.ema_update(shadows, params, wrap(decay))
        assert_all_close(shadows, want, [1] * len(want))


@given(
    st.lists(st.tuples(sizes, floats, floats), min_size=1, max_size=6),
    st.floats(0, 1, width=32),
    st.sampled_from([float, tensor]),
    generators,
)
def test_ema_update(backend, specs, decay, wrap, rng):
    check(backend, rng, [*specs, ((1,), ms.float32, ms.float32)], decay, wrap)


def test_2000_mixed_tensors(backend):
    count = 2000 if backend.is_native else 222  # The fallback takes them one by one.
    specs = [((i % 37,), FLOATS[i % 2], FLOATS[i % 3]) for i in range(count)]
    check(backend, np.random.default_rng(0), specs)


@pytest.mark.parametrize("sizes", [[0, 3, 4], [3, 0, 4], [3, 4, 0], [0] * 1000 + [3]], ids=len)
def test_empty_tensors_hide_no_others(backend, sizes):
    check(backend, np.random.default_rng(0), [((n,), ms.float32, ms.float32) for n in sizes])


@pytest.mark.parametrize("dtype", [ms.float16, ms.bfloat16], ids=str)
def test_float32_shadow_follows_a_16_bit_weight(backend, dtype):
    shadow, weight = parameter([1]), tensor([2], dtype)
    with backend.running("EmaUpdate"):
        for _ in range(1000):
            ops.ema_update([shadow], [weight], 0.9999)
        assert exact(shadow) == pytest.approx(1.09517, abs=1e-5)


def test_decay_near_one_keeps_its_precision(backend):
    shadow = parameter([0])
    with backend.running("EmaUpdate"):
        ops.ema_update([shadow], [tensor([1])], 0.999999)
        assert_close(shadow, [1e-6])


@pytest.mark.parametrize("dtype", [ms.int8, ms.uint8, ms.int16, ms.int32, ms.int64], ids=str)
def test_integers_are_copied(backend, dtype):
    shadow = parameter([0, 0, 0], dtype)
    with backend.running("EmaUpdate"):
        ops.ema_update([shadow], [tensor([7, 1, 100], dtype)], 0.9)
        assert list(exact(shadow)) == [7, 1, 100]


def test_the_two_ends_are_exact(backend):
    copied, kept = parameter([np.nan, 1e30]), parameter([0.5, 2])
    with backend.running("EmaUpdate"):
        ops.ema_update([copied], [tensor([0.5, 2])], 0.0)
        ops.ema_update([kept], [tensor([np.nan, np.inf])], 1.0)
        assert list(exact(copied)) == list(exact(kept)) == [0.5, 2]


def test_constant_infinity_stays(backend):
    shadow = parameter([-np.inf, 0, 0])
    with backend.running("EmaUpdate"):
        ops.ema_update([shadow], [tensor([-np.inf, np.inf, np.nan])], 0.5)
        np.testing.assert_array_equal(exact(shadow), [-np.inf, np.inf, np.nan])


def test_reads_a_view(backend):
    shadow, base = parameter(np.zeros((3, 2))), np.arange(6).reshape(2, 3)
    with backend.running("EmaUpdate"):
        ops.ema_update([shadow], [tensor(base).T], 0.5)
        assert_close(shadow, base.T / 2)
        ops.ema_update([shadow], [tensor(np.arange(10).reshape(5, 2))[2:]], 0.0)
        assert_close(shadow, [[4, 5], [6, 7], [8, 9]])


def test_follows_a_parameter_that_moved(backend):
    shadow, weight = parameter([0]), parameter([2])
    with backend.running("EmaUpdate"):
        ops.ema_update([shadow], [weight], 0.5)
        shadow.set_data(tensor([10]))
        weight.set_data(tensor([20]))
        ops.ema_update([shadow], [weight], 0.5)
        assert_close(shadow, [15])
