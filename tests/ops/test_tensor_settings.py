"""A setting in a Tensor has a number's range: an error where that is cheap, and NaN elsewhere."""

import mindspore as ms
import numpy as np
import pytest

import mindspore_fused as msf
from mindspore_fused import ops
from tests.backends import ASCEND, CUDA, FALLBACK
from tests.numeric import assert_close, exact, parameter, tensor
from tests.ops.test_modes import fresh
from tests.raw import launch

LARS = {"lr": 0.5, "weight_decay": 0.1, "momentum": 0.9, "coefficient": 0.1, "epsilon": 0.0}
LARS["loss_scale"] = 2.0
OUT_OF_RANGE = {
    "decay": [-0.5, 1.5, np.nan],
    "clip_norm": [0.0, -1.0, np.nan],
    **{name: [-1.0, np.inf, np.nan] for name in LARS},
    "loss_scale": [0.0, -1.0, np.inf, np.nan],
}
G = tensor([1, 2])


def step_with(name):
    """A function from the setting to what it affects, and the Parameter that it updates."""
    w, v = parameter([3, 4]), parameter([0, 0])
    others = {key: value for key, value in LARS.items() if key != name}

    def step(value):
        if name == "clip_norm":
            return ops.clip_by_global_norm((G,), value)[0]
        if name == "decay":
            ops.ema_update((w,), (G,), value)
        else:
            ops.lars_update((w,), (G,), (v,), **others, **{name: value})
        return w * 1

    return step, w


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_eager_call_on_the_cpu_raises(route, name):
    step, w = step_with(name)
    for value in OUT_OF_RANGE[name]:
        with route.selected(), pytest.raises(ValueError, match=name):
            step(tensor(value))
    assert_close(w, [3, 4])


def test_one_value_among_many(route):
    w, v = ([parameter([1]), parameter([1])] for _ in range(2))
    for lr in (tensor([1, -1]), [1.0, tensor(-1)]):
        with route.selected(), pytest.raises(ValueError, match="lr"):
            ops.lars_update(w, v, [parameter([0]), parameter([0])], lr)


@pytest.mark.parametrize("name", OUT_OF_RANGE)
@pytest.mark.parametrize("target", [FALLBACK, CUDA, ASCEND], ids=lambda target: target.name)
def test_elsewhere_it_gives_nan(target, name):
    step, w = step_with(name)
    compiled = ms.jit(step)
    with target.selected():
        for value in [0.5, *OUT_OF_RANGE[name]]:
            w.copy_(tensor([3, 4]))
            assert np.isnan(exact(compiled(tensor(value)))).tolist() == [value != 0.5] * 2


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_cpu_kernels_refuse_it_themselves(cpu_backend, name):
    """That is what guards a compiled call."""
    library, (w, g, v) = cpu_backend.backend.entry_points, np.ones((3, 2), np.float32)
    for value in OUT_OF_RANGE[name]:
        if name == "decay":
            call = ("EmaUpdate", w, g, 1 - value, None)
        elif name == "clip_norm":
            call = ("ClipByGlobalNorm", np.zeros(1, np.int8), g, value, w, None)
        else:
            lr, decay, momentum, *rest = {**LARS, name: value}.values()
            call = ("LarsUpdate", g[:1], w, g, v, lr, decay, momentum, 0.0, *rest, 0, None)
        assert launch(library, *call) == 1
        assert library.last_error().startswith(name)
    assert w.tolist() == [1, 1]


def float64_steps(w, v, shadow, g, decay, limit):
    ops.lars_update((w,), (ops.clip_by_global_norm(g, limit),), (v,), [0.1], adapt=False)
    ops.ema_update((shadow,), (g,), decay)
    return g


def test_float64_settings_are_not_rounded(compiled):
    w, v, shadow = (parameter([value], ms.float64) for value in (1, 0, 0))
    given = [tensor(value, ms.float64) for value in ([3], 0.3, 0.7)]
    with msf.use_backend("auto"):
        compiled(fresh(float64_steps))(w, v, shadow, *given).asnumpy()
    assert_close(w, [1 - 0.1 * 0.7], arithmetic=1e-15)
    assert_close(shadow, [(1 - 0.3) * 3], arithmetic=1e-15)
