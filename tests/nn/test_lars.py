import warnings

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, nn

from mindspore_fused.nn import EMA, LARS
from tests import reference
from tests.backends import BEST_CPU
from tests.numeric import assert_all_close, assert_close, exact, tensor

SHAPES = {"dense.weight": (3, 4), "dense.bias": (3,), "norm.gamma": (3,)}
STEPS = 200


def weights():
    rng = np.random.default_rng(0)
    return [Parameter(tensor(rng.normal(size=shape)), name) for name, shape in SHAPES.items()]


def gradient_steps(count=STEPS, scale=1.0):
    rng = np.random.default_rng(1)
    return [
        tuple(tensor(rng.normal(size=s) * scale) for s in SHAPES.values()) for _ in range(count)
    ]


class FadingDecay(nn.Cell):
    def construct(self, step):
        return 0.1 / (1 + step.astype(ms.float32))


RATES = np.linspace(0.2, 0.01, STEPS).tolist()


def grouped(w, first, second):
    return [{"params": w[2:], **first}, {"params": w[:2], **second}, {"order_params": w}]


# The optimizer, LARS's own settings, and what the reference needs for tensor i at step t.
VARIANTS = {
    "plain": (lambda w: nn.Momentum(w, 0.1, 0.9, 0.05), {}, lambda i, t: {}),
    "nesterov": (
        lambda w: nn.Momentum(w, 0.1, 0.9, 0.05, use_nesterov=True),
        {},
        lambda i, t: {"nesterov": True},
    ),
    "loss scale": (
        lambda w: nn.Momentum(w, 0.1, 0.9, 0.05, 64.0),
        {},
        lambda i, t: {"loss_scale": 64},
    ),
    "clip under a list": (
        lambda w: nn.Momentum(w, RATES, 0.9, 0.05),
        {"use_clip": True},
        lambda i, t: {"lr": RATES[t]},
    ),
    "moco under a schedule": (
        lambda w: nn.Momentum(w, nn.ExponentialDecayLR(0.1, 0.5, 100), 0.9, 0.05),
        {"skip_zero_norm": True, "decay_in_norm": True},
        lambda i, t: {"lr": 0.1 * 0.5 ** (t / 100)},
    ),
    "dynamic decay": (
        lambda w: nn.Momentum(w, 0.1, 0.9, FadingDecay(), 8.0),
        {},
        lambda i, t: {"weight_decay": 0.1 / (1 + t) * (i < 2), "loss_scale": 8},
    ),
    "groups": (
        lambda w: nn.Momentum(grouped(w, {"lr": 0.3}, {"weight_decay": 0.2}), 0.1, 0.9, 0.05),
        {"use_clip": True},
        lambda i, t: {"lr": 0.3, "weight_decay": 0.05} if i == 2 else {"weight_decay": 0.2},
    ),
    "dynamic groups": (
        lambda w: nn.Momentum(
            grouped(w, {"lr": RATES, "weight_decay": FadingDecay()}, {}), 0.1, 0.9
        ),
        {},
        lambda i, t: (
            {"lr": RATES[t], "weight_decay": 0.1 / (1 + t)} if i == 2 else {"weight_decay": 0}
        ),
    ),
    "sgd": (lambda w: nn.SGD(w, 0.1, 0.0, 0.5, 0.05), {}, lambda i, t: {"momentum": 0}),
    "sgd dampened": (
        lambda w: nn.SGD(w, 0.1, 0.9, 0.3, 0.05),
        {},
        lambda i, t: {"dampening": 0.3 if t else 0},
    ),
    "sgd nesterov": (
        lambda w: nn.SGD(w, 0.1, 0.9, 0.0, 0.05, True),
        {},
        lambda i, t: {"nesterov": True},
    ),
}


def check_trajectory(backend, variant, steps):
    make, own, settings_at = VARIANTS[variant]
    w = weights()
    state = [(values, 0 * values) for values in exact(w)]
    lars = LARS(make(w), coefficient=0.05, **own)
    with backend.running("LarsUpdate"):
        for t, grads in enumerate(gradient_steps(steps, lars.loss_scale)):
            lars(grads)
            for i, ((weight, velocity), g) in enumerate(zip(state, exact(grads))):
                usual = {"lr": 0.1, "weight_decay": 0.05 * (i < 2), "adapt": i != 1}
                settings = {**usual, **own, **settings_at(i, t)}
                state[i] = reference.lars(weight, g, velocity, coefficient=0.05, **settings)
        assert_all_close(w, [weight for weight, _ in state], arithmetic=2e-5)
    assert lars.global_step == steps


@pytest.mark.without_queues
@pytest.mark.parametrize("variant", VARIANTS)
def test_200_steps(mode, variant):
    check_trajectory(BEST_CPU, variant, STEPS)


@pytest.mark.parametrize("variant", ["dynamic groups", "sgd dampened"])
def test_on_every_route(route, mode, variant):
    check_trajectory(route, variant, 3)


OTHERS = {
    "Adam": lambda w, **decay: nn.Adam(w, 0.01, eps=0.1, **decay),
    "AdamWeightDecay": lambda w, weight_decay=0.0, loss_scale=None: nn.AdamWeightDecay(
        w, 0.01, eps=0.1, weight_decay=weight_decay
    ),
    "centralised": lambda w, **decay: nn.Momentum(
        [{"params": w, "grad_centralization": True}], 0.1, 0.9, **decay
    ),
}


@pytest.mark.parametrize("other", OTHERS)
def test_over_another_optimizer(route, mode, other):
    w, twins = weights(), weights()
    inner, plain = OTHERS[other](w, weight_decay=0.05, loss_scale=4.0), OTHERS[other](twins)
    LARS(inner)  # Wrapping twice must not lose the decay.
    lars = LARS(inner, coefficient=0.05, lars_filter=lambda p: p.ndim > 1)
    settings = {"weight_decay": 0.05, "coefficient": 0.05, "loss_scale": inner.loss_scale}
    with route.running("LarsScale"):
        for grads in gradient_steps(5):
            lars(grads)
            scaled = [
                reference.lars_gradient(weight, g, 0, adapt=weight.ndim > 1, **settings)
                for weight, g in zip(exact(twins), exact(grads))
            ]
            plain(tuple(map(tensor, scaled)))
        assert_all_close(w, exact(twins))
    assert lars.global_step == 5


@pytest.mark.parametrize(
    ("name", "want"), [("weight", [-0.0036666, 0.0006666]), ("bias", [-0.8, 0.6])]
)
def test_first_step_after_wrapping_twice(mode, name, want):
    w = Parameter(tensor([3, 4]), name)
    momentum = nn.Momentum([w], 1.0, 0.9, 0.1)
    LARS(momentum)
    LARS(momentum)((tensor([0.8, -0.6]),))
    np.testing.assert_allclose(exact(w) - [3, 4], want, atol=5e-7)


def test_warns_once_of_tensors_that_cannot_move():
    zeros = [Parameter(tensor([0, 0]), name) for name in ("a.beta", "b.beta", "c.bias")]
    with pytest.warns(UserWarning, match=r"zero: a\.beta, b\.beta\.") as caught:
        lars = LARS(nn.Momentum(zeros, 1.0, 0.9))
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        lars((tensor([1, 1]),) * 3)
        LARS(nn.Momentum(zeros, 1.0, 0.9), skip_zero_norm=True)


class Regression(nn.Cell):
    def __init__(self):
        super().__init__()
        self.w = Parameter(tensor([3, 4]))

    def construct(self, x):
        return (self.w * x).sum()


def train_one_step(network, lars, x):
    nn.TrainOneStepCell(network, lars)(x)


class LossScaleCell(nn.TrainOneStepWithLossScaleCell):
    """Stock's cell, except for its overflow check, which has no CPU kernel."""

    def start_overflow_check(self, pre_cond, compute_input):
        return pre_cond, compute_input

    def get_overflow_status(self, status, compute_output):
        return ms.ops.logical_not(ms.ops.isfinite(compute_output[0]).all())


def with_loss_scale(network, lars, x):
    LossScaleCell(network, lars, tensor(128.0))(x)


def model_train(network, lars, x):
    data = ms.dataset.NumpySlicesDataset({"x": x.asnumpy()[None]})
    ms.Model(network, optimizer=lars).train(1, data)


def functional(network, lars, x):
    differentiated = ms.value_and_grad(network, None, lars.parameters)

    @ms.jit
    def step(x):
        loss, grads = differentiated(x)
        lars(grads)
        return loss

    step(x)


@pytest.mark.parametrize("drive", [train_one_step, with_loss_scale, model_train, functional])
def test_ways_to_train(route, mode, drive):
    network = Regression()
    lars = LARS(nn.Momentum(network.trainable_params(), 1.0, 0.9, 0.1))
    with route.running("LarsUpdate"):
        drive(network, lars, tensor([0.8, -0.6]))
        assert_close(network.w, [2.9963334, 4.0006666], scale=0.1)


def test_overflow_changes_nothing(route, mode):
    network = Regression()
    lars = LARS(nn.SGD(network.trainable_params(), 1.0, 0.9))
    step = LossScaleCell(network, lars, tensor(128.0))
    before = exact(list(lars.get_parameters()))
    with route.running("LarsUpdate"):
        assert step(tensor([np.inf, 1]))[1]
        assert all(map(np.array_equal, exact(list(lars.get_parameters())), before))
        assert not step(tensor([1, 1]))[1]
        assert lars.global_step == 1


@pytest.mark.parametrize("variant", ["plain", "groups", "dynamic groups", "sgd dampened"])
def test_checkpoints_move_both_ways(tmp_path, variant):
    make, path = VARIANTS[variant][0], str(tmp_path / "lars.ckpt")
    ours, stock, resumed = LARS(make(weights())), nn.LARS(make(weights())), LARS(make(weights()))
    first, second = gradient_steps(2)
    ours(first)
    for source, target in ((ours, stock), (stock, resumed)):
        ms.save_checkpoint(source, path)
        assert ms.load_param_into_net(target, ms.load_checkpoint(path)) == ([], [])
    ours(second)
    resumed(second)
    assert all(map(np.array_equal, exact(ours.parameters), exact(resumed.parameters)))


def test_sgd_state_lets_stock_carry_on():
    w, twins = weights(), weights()
    inner, stock = (nn.SGD(group, 0.1, 0.9, 0.3) for group in (w, twins))
    first, second = gradient_steps(2)
    LARS(inner, lars_filter=lambda _: False)(first)
    stock(first)
    inner(second)
    stock(second)
    assert_all_close(w, exact(twins))


def test_refuses_sharded_weights():
    network = Regression()
    momentum = nn.Momentum(network.trainable_params(), 1.0, 0.9)
    built_before = LARS(momentum)
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel")
    try:
        for use in (lambda: LARS(momentum), lambda: EMA(network), lambda: built_before(())):
            with pytest.raises(RuntimeError, match="semi_auto_parallel may shard"):
                use()
    finally:
        ms.reset_auto_parallel_context()


def test_wraps_only_an_optimizer():
    with pytest.raises(TypeError, match="optimizer must be"):
        LARS(weights())
