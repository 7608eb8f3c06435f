"""The private step without noise, against float64; its size; and what it refuses."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import mint, nn

import mindspore_fused as msf
from mindspore_fused.train import AdaGaussianRandom, AdaptiveClipping
from tests.backends import BEST_CPU
from tests.numeric import assert_all_close, assert_close, exact, tensor
from tests.processes import python
from tests.train.private import ROWS, Regression, batch, clipped_mean, step_for

BOUND, RATE = 3.0, 0.1


def momentum(weights, loss_scale=1.0):
    return nn.Momentum(weights, RATE, 0.9, loss_scale=loss_scale)


def momentum_rule(w, g, state, t):
    state["v"] = 0.9 * state.get("v", 0) + g
    return w - RATE * state["v"]


def lars_rule(w, g, state, t):
    trust = 0.5 * np.linalg.norm(w) / (np.linalg.norm(g) + 1e-5)
    return momentum_rule(w, trust * g, state, t)


def adam_rule(w, g, state, t):
    state["m"] = 0.9 * state.get("m", 0) + 0.1 * g
    state["v"] = 0.999 * state.get("v", 0) + 0.001 * g**2
    return w - RATE * state["m"] / (1 - 0.9**t) / (np.sqrt(state["v"] / (1 - 0.999**t)) + 0.5)


def fused_adamw(weights):
    return msf.nn.FusedOptimizer(mint.optim.AdamW(weights, RATE, eps=0.5, weight_decay=0.0))


def assert_follows(step, rule, count, batches):
    weights, states = exact(step.weights), [{}, {}]
    for t, inputs in enumerate(batches, 1):
        loss, grads, share = clipped_mean(weights, inputs, count, BOUND)
        assert 0 < share < 1
        weights = [rule(w, g, state, t) for w, g, state in zip(weights, grads, states)]
        got = step(*inputs)
        if np.isfinite(loss):
            assert_close(got, loss)
        else:
            assert not np.isfinite(exact(got))
        assert_all_close(step.weights, weights)


@pytest.mark.parametrize("count", [4, None])
def test_matches_float64(route, mode, count):
    with route.running("ClipAndAccumulate"):
        step = step_for(Regression(), momentum, norm_bound=BOUND, micro_batches=count)
        assert_follows(step, momentum_rule, count or ROWS, [batch(1), batch(2)])


@pytest.mark.parametrize(
    ("optimizer", "rule"),
    [
        (fused_adamw, adam_rule),
        (lambda weights: msf.nn.LARS(momentum(weights), coefficient=0.5), lars_rule),
        (lambda weights: momentum(weights, 1024.0), momentum_rule),
        (lambda weights: msf.nn.FusedOptimizer(momentum(weights, 1024.0)), momentum_rule),
    ],
    ids=["fused", "lars", "loss_scale", "fused_loss_scale"],
)
def test_sens_is_undone_for_any_optimizer(mode, optimizer, rule):
    step = step_for(Regression(), optimizer, norm_bound=BOUND, sens=1024.0, micro_batches=4)
    assert_follows(step, rule, 4, [batch(1), batch(2)])


def test_under_jit():
    step = step_for(Regression(), momentum, norm_bound=BOUND, micro_batches=4)
    step.construct = ms.jit(step.construct)
    assert_follows(step, momentum_rule, 4, [batch(1), batch(2)])


def test_gradient_that_is_not_finite_adds_nothing(mode):
    x, y = exact(batch())
    x[2, 0], y[5, 1] = np.nan, np.inf
    step = step_for(Regression(), momentum, norm_bound=BOUND)
    with np.errstate(invalid="ignore"):
        assert_follows(step, momentum_rule, ROWS, [(tensor(x), tensor(y)), batch(2)])


def test_sens_saves_small_float16_gradients(mode):
    class Faint(nn.Cell):
        def __init__(self):
            super().__init__()
            self.weight = ms.Parameter(tensor([0.0]), "weight")

        def construct(self, x):
            return (self.weight.astype(ms.float16) * x).astype(ms.float32).sum() * 2.0**-30

    step = step_for(Faint(), sens=2.0**20)
    step(tensor([[1.0], [3.0]], ms.float16))
    assert exact(step.weights[0]) == -(2.0**-29)


def test_bound_follows_the_unclipped_share(mode):
    clip = AdaptiveClipping(0.9, 0.7, fraction_stddev=0.0)
    step = step_for(Regression(), momentum, norm_bound=BOUND, sens=8.0, clip_mech=clip)
    weights, states, bound = exact(step.weights), [{}, {}], BOUND
    for seed in (1, 2, 3):
        _, grads, share = clipped_mean(weights, batch(seed), ROWS, bound)
        weights = [momentum_rule(w, g, s, 0) for w, g, s in zip(weights, grads, states)]
        bound *= np.exp(-0.7 * (share - 0.9))
        step(*batch(seed))
        assert_all_close([*step.weights, step.norm_bound], [*weights, bound])


@pytest.mark.parametrize(("share", "limit"), [(1.0, 1e-12), (0.0, 1e12)])
def test_bound_stays_positive_and_finite(share, limit):
    clip = AdaptiveClipping(learning_rate=1000.0)
    assert_close(clip(tensor(share), tensor(1.0)), limit)


def test_model_train(mode):
    batches = [batch(1), batch(2)]
    columns = tuple(np.concatenate(exact(c)).astype(np.float32) for c in zip(*batches))
    step, by_hand = (step_for(Regression(), fused_adamw, norm_bound=BOUND) for _ in range(2))
    ms.Model(step).train(1, ms.dataset.NumpySlicesDataset(columns, shuffle=False).batch(ROWS))
    assert_follows(by_hand, adam_rule, ROWS, batches)
    np.testing.assert_equal(exact(step.weights), exact(by_hand.weights))


@pytest.mark.parametrize("mode", [ms.GRAPH_MODE], ids=["graph"], indirect=True)
def test_graph_does_not_grow_with_the_count(mode):
    def graph_bytes(count):
        step, before = step_for(Regression()), BEST_CPU.backend.launches("ClipAndAccumulate")
        exact(step(*batch(rows=count)))
        assert BEST_CPU.backend.launches("ClipAndAccumulate") - before >= count
        return len(step.get_func_graph_proto())

    assert 0 < graph_bytes(200) < 1.1 * graph_bytes(2)


def test_memory_does_not_grow_with_the_count():
    python("""
        from tests.train.private import Flat, batch, step_for

        def peak_after(count):
            step_for(Flat(2**19))(*batch(rows=count)).asnumpy()
            return peak_kb()

        for mode in (ms.GRAPH_MODE, ms.PYNATIVE_MODE):
            ms.set_context(mode=mode)
            few = peak_after(2)
            growth = peak_after(64) - few
            assert growth < 64 * 1024, (mode, growth)  # The gradients of all would take 256 MB.
    """)


@pytest.mark.parametrize(
    ("inputs", "error", "cause"),
    [
        (batch(rows=6), ValueError, "6 rows does not divide into micro_batches=4"),
        ((batch()[0], batch(rows=4)[1]), ValueError, "input 1 has 4 rows, but input 0 8"),
        ((batch()[0], 1.0), TypeError, "input 1 must be a Tensor with a row"),
        ((batch()[0], tensor(1.0)), TypeError, "input 1 must be a Tensor with a row"),
        ((), TypeError, "no inputs"),
    ],
)
def test_refused_batch_changes_nothing(mode, inputs, error, cause):
    step = step_for(Regression(), micro_batches=4, noise_mech=AdaGaussianRandom(seed=1))
    before = exact(list(step.get_parameters()))
    with pytest.raises(error, match=cause):
        step(*inputs)
    np.testing.assert_equal(exact(list(step.get_parameters())), before)


def test_empty_batch_is_refused():
    with pytest.raises(ValueError, match="the batch is empty"):
        step_for(Regression())(*batch(rows=0))


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"noise_mech": AdaGaussianRandom(2.0)}, ValueError, "norm_bound=2.0, but the cell 1.0"),
        ({"noise_mech": AdaptiveClipping()}, TypeError, "noise_mech must be .*AdaGaussianRandom"),
        ({"clip_mech": "Gaussian"}, TypeError, "clip_mech must be .*AdaptiveClipping"),
        ({"norm_bound": 0.0}, ValueError, "norm_bound"),
        ({"norm_bound": float("inf")}, ValueError, "norm_bound"),
        ({"sens": 0.0}, ValueError, "sens"),
        ({"micro_batches": 0}, ValueError, "micro_batches"),
        ({"micro_batches": 2.0}, TypeError, "micro_batches"),
    ],
)
def test_refused_settings(options, error, cause):
    with pytest.raises(error, match=cause):
        step_for(Regression(), **options)


def normalized(norm):
    return nn.WithLossCell(nn.SequentialCell(nn.Dense(3, 2), norm), nn.MSELoss())


@pytest.mark.parametrize(
    "kind", [nn.BatchNorm1d, nn.BatchNorm3d, nn.InstanceNorm2d, mint.nn.BatchNorm2d]
)
def test_running_statistics_are_refused(kind):
    with pytest.raises(ValueError, match=r"_backbone\.1\S* is a \w+Norm\dd in training"):
        step_for(normalized(kind(2)).set_train())


def test_batch_norm_is_refused_once_it_trains(mode):
    step = step_for(normalized(nn.BatchNorm1d(2)), micro_batches=2)
    with pytest.raises(ValueError, match="BatchNorm1d in training"):
        step.set_train()(*batch())


def test_frozen_batch_norm_is_taken(mode):
    norm = nn.BatchNorm1d(2, use_batch_statistics=False)
    step_for(normalized(norm), micro_batches=2).set_train()(*batch())
    assert exact(norm.beta).all()
    assert not exact(norm.moving_mean).any()
