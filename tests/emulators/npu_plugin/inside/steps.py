"""EMA and LARS give float64's values, and no step waits for the device."""

from collections import Counter

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import mindspore_fused as msf
from tests import reference
from tests.emulators.npu_plugin import device as npu
from tests.nn import optimizers
from tests.numeric import assert_close, exact, normal, parameter

STEPS = 20
RNG = np.random.default_rng(0)


def later_events(step, kernel):
    """Those of `step(1)` to `step(STEPS)`, after `step(0)`."""
    step(0)
    with npu.running(kernel), npu.events() as events:
        for i in range(STEPS):
            step(i + 1)
    return events


def test_a_new_number_costs_one_upload():
    shadow, param = parameter(RNG.normal(size=40)), normal(RNG, 40)

    def step(i):
        msf.ops.ema_update([shadow], [param], 0.9 + i / 1000)

    assert later_events(step, "EmaUpdate") == Counter(upload=STEPS)
    assert later_events(step, "EmaUpdate") == Counter()


def test_reading_a_value_shows_as_a_wait():
    """So the other tests can fail."""
    x = normal(RNG, 40)
    events = later_events(lambda _: msf.ops.gelu(x).asnumpy(), "Gelu")
    assert events["download"] == STEPS <= events["wait"]


def test_ema():
    model = nn.Dense(8, 5, has_bias=False)
    ema = msf.nn.EMA(model, 0.9, update_after_step=None, update_every=1, warmup=None)
    first = exact(model.weight)
    model.weight.set_data(normal(RNG, (5, 8)))
    assert set(later_events(lambda _: ema.update(), "EmaUpdate")) == {"upload"}
    want = reference.ema(first, exact(model.weight), 0.9 ** (STEPS + 1))
    assert_close(ema.averaged_state()["weight"], want)


@pytest.mark.parametrize("compiled", [lambda function: function, ms.jit], ids=["eager", "jit"])
def test_lars(compiled):
    """Not in GRAPH_MODE, where MindSpore waits once in each call of any Cell."""
    weight = parameter(RNG.normal(size=40))
    grad = normal(RNG, 40).move_to("Ascend")  # A graph waits for one that is on the host.
    lars = msf.nn.LARS(nn.Momentum([weight], 0.5, 0.9, weight_decay=0.1))
    want = exact(weight), 0

    @compiled
    def step(grad):
        return lars((grad,))

    assert later_events(lambda _: step(grad), "LarsUpdate") == Counter(AssignAdd=STEPS)
    for _ in range(STEPS + 1):
        want = reference.lars(want[0], exact(grad), want[1], 0.5, weight_decay=0.1)
    assert_close(weight, want[0])


@pytest.mark.parametrize("compiled", [lambda function: function, ms.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("name", ["mint.AdamW", "Lamb", "SGD"])
def test_fused_optimizer_stays_on_the_device(compiled, name):
    step = compiled(optimizers.step_of(optimizers.in_full(name, optimizers.model())))
    grads = [g.move_to("Ascend") for g in optimizers.scaled(name, optimizers.gradients(1)[0])]
    events = later_events(lambda _: step(*grads), optimizers.CASES[name].kernel + "Ema")
    assert (events["download"], events["wait"]) == (0, 0)


def test_lars_over_sgd_clears_the_marks_of_its_first_step():
    """They are also the condition of that copy, which many cores read."""
    weights = [parameter(RNG.normal(size=size)) for size in (40, 20000)]
    sgd = nn.SGD(weights, 0.5, 0.9)
    with npu.running("Copy", "LarsUpdate"):
        msf.nn.LARS(sgd)(tuple(normal(RNG, w.shape) for w in weights))
    assert not any(exact(stat).any() for stat in sgd.stat)
