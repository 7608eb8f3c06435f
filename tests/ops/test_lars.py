import mindspore as ms
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindspore_fused import ops
from mindspore_fused.ops._lars import lars_flags, lars_scale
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
from tests.ops.test_ema import sizes

shared_settings = st.fixed_dictionaries(
    {
        "momentum": st.sampled_from([0.0, 0.9]),
        "coefficient": st.sampled_from([0.001, 0.5]),
        "epsilon": st.sampled_from([0.0, 1e-5, 1.0]),
        "loss_scale": st.sampled_from([1.0, 3.0]),
        "nesterov": st.booleans(),
        "use_clip": st.booleans(),
        "skip_zero_norm": st.booleans(),
        "decay_in_norm": st.booleans(),
    }
)


def check(backend, rng, specs, wrap=list, **settings):
    params = [parameter(rng.normal(size=shape), dtype) for shape, dtype, _, _ in specs]
    grads = [normal(rng, shape, dtype) for shape, _, dtype, _ in specs]
    velocities = [parameter(rng.normal(0, 0.1, shape), dtype) for shape, _, _, dtype in specs]
    lr, decay = rng.uniform(0.01, 1, (2, len(specs))).tolist()
    adapt = (rng.random(len(specs)) < 0.8).tolist()
    want = [
        reference.lars(*state, lr[i], weight_decay=decay[i], adapt=adapt[i], **settings)
        for i, state in enumerate(zip(*exact([params, grads, velocities])))
    ]
    with backend.running("LarsUpdate"):
        ops.lars_update(
            params, grads, velocities, wrap(lr), weight_decay=wrap(decay), adapt=adapt, **settings
        )
        for param, velocity, (weight_wanted, velocity_wanted) in zip(params, velocities, want):
            assert_close(param, weight_wanted, scale=1)
            assert_close(velocity, velocity_wanted, scale=0.5)


def tensor_each(values):
    return [tensor(value) for value in values]


@given(
    st.lists(st.tuples(sizes, floats, floats, floats), max_size=4),
    shared_settings,
    st.sampled_from([list, tensor, tensor_each]),
    generators,
)
def test_lars_update(backend, specs, settings, wrap, rng):
    check(backend, rng, [*specs, ((5,), *[ms.float32] * 3)], wrap, **settings)


@given(st.lists(st.tuples(sizes, floats, floats), max_size=3), st.booleans(), generators)
def test_scaling_alone(backend, specs, use_clip, rng):
    specs = [*specs, ((5,), ms.float32, ms.float32)]
    params = [normal(rng, shape, dtype) for shape, dtype, _ in specs]
    grads = [normal(rng, shape, dtype) for shape, _, dtype in specs]
    settings = {"weight_decay": 0.1, "coefficient": 0.2, "loss_scale": 2.0, "use_clip": use_clip}
    want = [
        reference.lars_gradient(*pair, 0.5, **settings) for pair in zip(*exact([params, grads]))
    ]
    flags = lars_flags(False, use_clip, False, False)
    with backend.running("LarsScale"):
        got = lars_scale(params, grads, True, 0.5, 0.1, 0.0, 0.0, 0.2, 1e-5, 2.0, flags)
        assert_all_close(got, want)


def test_2000_mixed_tensors(backend):
    count = 2000 if backend.is_native else 100  # The fallback runs 30 eager ops a tensor.
    specs = [((i % 37,), FLOATS[i % 3], FLOATS[i % 2], ms.float32) for i in range(count)]
    check(backend, np.random.default_rng(0), specs, coefficient=0.5)


def first_step(backend, w, g, **settings):
    """What a step with a rate of 1 adds to the weight, which is minus the velocity."""
    weight, velocity = parameter(w), parameter(np.zeros(len(w)))
    with backend.running("LarsUpdate"):
        ops.lars_update([weight], [tensor(g)], [velocity], 1.0, **settings)
        assert_close(weight, np.float32(w) - exact(velocity))
    return -exact(velocity)


@pytest.mark.parametrize(
    ("settings", "want"),
    [
        ({}, [-0.0036666, 0.0006666]),
        ({"loss_scale": 1024.0}, [-0.0036666, 0.0006666]),
        ({"adapt": False}, [-0.8, 0.6]),
        ({"decay_in_norm": True}, [-0.004919, 0.000894]),
    ],
)
def test_known_steps(backend, settings, want):
    g = np.array([0.8, -0.6]) * settings.get("loss_scale", 1)
    got = first_step(backend, [3, 4], g, weight_decay=0.1, **settings)
    np.testing.assert_allclose(got, want, atol=5e-7)


def test_zero_weight(backend):
    assert not first_step(backend, [0, 0], [0.6, 0.8]).any()
    assert not first_step(backend, [0, 0], [0, 0], epsilon=0.0).any()
    moved = first_step(backend, [0, 0], [0.6, 0.8], skip_zero_norm=True)
    np.testing.assert_allclose(moved, [-0.6, -0.8], rtol=1e-6)


def test_norms_of_ten_million_values(backend):
    w, g = np.random.default_rng(0).standard_normal((2, 10**7), np.float32).astype(np.float64)
    step = first_step(backend, w, g, coefficient=1.0, epsilon=0.0)
    assert np.linalg.norm(step) == pytest.approx(np.linalg.norm(w), rel=1e-6)


def test_nan_stays_in_its_tensor(backend):
    params, velocities = ([parameter([1, 2]) for _ in range(3)] for _ in range(2))
    with backend.running("LarsUpdate"):
        ops.lars_update(params, tensor_each([[1, 1], [np.nan, 1], [1, 1]]), velocities, 0.1)
        assert [np.isnan(p).sum() for p in exact(params)] == [0, 2, 0]
