"""Compiled calls on more tensors than one op may return. bench/compile_time.py has their times."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import mindspore_fused as msf
from mindspore_fused import ops
from mindspore_fused.ops import _list_results
from mindspore_fused.ops._lars_fallback import one_each
from tests import reference
from tests.backends import ASCEND, BEST_CPU
from tests.numeric import assert_all_close, assert_close, exact, normal, parameter, tensor


@pytest.fixture
def groups_of_two(monkeypatch):
    monkeypatch.setattr(_list_results, "MOST_OUTPUTS", 2)


@pytest.mark.usefixtures("groups_of_two")
@pytest.mark.parametrize("limit", [0.5, 100.0, np.inf])
def test_clipping_in_groups_with_gradients(binding, limit):
    rng = np.random.default_rng(0)
    x, dy = ([normal(rng, shape) for shape in (3, (), (2, 2), 1, 4)] for _ in range(2))
    grad, sens = ms.ops.GradOperation(get_all=True, sens_param=True), tuple(dy)

    def clipped(limit, *x):
        return ops.clip_by_global_norm(x, limit)

    @ms.jit
    def both(limit, *x):
        return clipped(limit, *x), grad(clipped)(limit, *x, sens)

    values = exact(x)
    norm = np.sqrt(sum(map(np.vdot, values, values)))
    factor, along = min(limit / norm, 1), sum(map(np.vdot, values, exact(dy))) * (norm > limit)
    dx = [(d - t * along / norm**2) * factor for t, d in zip(values, exact(dy))]
    with binding.running("GlobalNorm", "ClipByNorm"):
        y, gradients = both(tensor(limit), *x)
        assert_all_close(y, [t * factor for t in values])
        assert_all_close(gradients, [along / norm, *dx], [1] * 6)


class Step(nn.Cell):
    def __init__(self, model, optimizer):
        super().__init__(auto_prefix=False)
        self.lars = msf.nn.LARS(optimizer, coefficient=0.1, use_clip=True, lars_filter=is_adapted)
        self.ema = msf.nn.EMA(model, 0.5, None, 1, warmup=None)

    @ms.jit
    def construct(self, grads):
        successes = self.lars(ops.clip_by_global_norm(grads))
        self.ema.update()
        return len(successes)


def is_adapted(p):
    return p.size != 2


def check_step(count, make_optimizer, rates):
    rng, model = np.random.default_rng(0), nn.Cell()
    shapes = [(), *[1 + i % 3 for i in range(count - 1)]]
    model.weights = weights = ms.ParameterTuple(parameter(rng.normal(size=s)) for s in shapes)
    grads, before = tuple(normal(rng, shape) for shape in shapes), exact(weights)
    step = Step(model, make_optimizer(weights))
    assert step(ms.mutable(grads)) == count
    clipped = reference.clip_by_global_norm(exact(grads))
    settings = {"coefficient": 0.1, "use_clip": True}
    want = [
        reference.lars(w, g, 0, lr, adapt=is_adapted(w), **settings)[0]
        for w, g, lr in zip(before, clipped, rates)
    ]
    assert_all_close(weights, want, [1] * count)
    for shadow, old, new in zip(step.ema.ema_params, before, want):
        assert_close(shadow, (old + new) / 2, 1)


class Momentum(nn.Momentum):
    """LARS fuses stock's class alone, so this one gets scaled gradients."""


@pytest.mark.usefixtures("groups_of_two")
def test_scaling_in_groups(binding):
    rates = [0.1, 0.2, 0.3, 0.4, 0.5]

    def with_own_rates(weights):
        return Momentum([{"params": [w], "lr": lr} for w, lr in zip(weights, rates)], 1.0, 0.9)

    with binding.running("LarsScale", "ClipByNorm"):
        check_step(5, with_own_rates, rates)


def test_more_tensors_than_a_graph_may_recurse_for():
    """DenseNet-169 has 508."""
    with BEST_CPU.running("LarsUpdate", "EmaUpdate", "ClipByNorm"):
        check_step(1100, lambda weights: nn.Momentum(weights, 0.5, 0.9), [0.5] * 1100)


def test_a_rate_for_each_of_them():
    rates = [(1 + i) / 1024 for i in range(520)]

    def with_own_rates(weights):
        return nn.Momentum([{"params": [w], "lr": lr} for w, lr in zip(weights, rates)], 1.0, 0.9)

    with BEST_CPU.running("LarsUpdate"):
        check_step(520, with_own_rates, rates)


@pytest.mark.parametrize("target", [ASCEND], ids=["ascend"])
def test_as_many_through_the_glue(target):
    shadows, x = tuple(parameter([0]) for _ in range(520)), tensor([2])

    @ms.jit
    def average_and_measure(values):
        ops.ema_update(shadows, values, 0.5)
        return ops.global_norm(values)

    with target.running("EmaUpdate", "GlobalNorm"):
        assert_close(average_and_measure(ms.mutable((x,) * 520)), 2 * np.sqrt(520))
        assert np.all(np.array(exact(shadows)) == 1)


def test_the_fallback_repeats_a_setting_as_often():
    @ms.jit
    def total(x):
        return ms.ops.addn(one_each(x, 1101))

    assert_close(total(tensor(2)), 2202)
