"""Ways in which a run could lose its privacy while epsilon stayed small."""

import copy
import math
import os
import pickle
from unittest import mock

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

from mindspore_fused.train import AdaGaussianRandom, AdaptiveClipping
from tests.numeric import exact, tensor
from tests.train.private import Flat, Regression, batch, movement, step_for


def test_model_with_an_optimizer_is_refused():
    step = step_for(Regression())
    with pytest.raises(TypeError, match="without optimizer or loss_fn"):
        ms.Model(step, optimizer=step.optimizer)


def test_loss_carries_no_gradient():
    step = step_for(Regression(), lambda weights: nn.Momentum(weights, 0.1, 0.9))
    grads = ms.grad(lambda x, y: step(x, y), None, step.weights)(*batch())
    assert not any(g.any() for g in exact(grads))


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        *((None, name) for name in ("noise_mech", "clip_mech", "micro_batches", "sens")),
        ("noise_mech", "initial_noise_multiplier"),
        ("noise_mech", "norm_bound"),
        ("clip_mech", "learning_rate"),
    ],
)
def test_settings_are_fixed(owner, name):
    step = step_for(Regression(), noise_mech=AdaGaussianRandom(), clip_mech=AdaptiveClipping())
    with pytest.raises(AttributeError, match=f"{name} cannot be set"):
        setattr(getattr(step, owner) if owner else step, name, 2)


def noise_of(mechanism):
    return movement(step_for(Flat(), micro_batches=1, noise_mech=mechanism), batch()).ravel()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("seed", [None, 1])
def test_copies_share_noise_only_by_a_seed(clone, seed):
    template = AdaGaussianRandom(seed=seed)
    correlation = np.corrcoef(noise_of(clone(template)), noise_of(clone(template)))[0, 1]
    assert correlation == pytest.approx(1 if seed else 0, abs=0.05)


def test_pickle_holds_no_secret_key():
    noise = AdaGaussianRandom()
    assert noise._generator._key.asnumpy().tobytes() not in pickle.dumps(noise)


def test_processes_of_a_fork_draw_other_noise():
    def drawn_in(process):
        with mock.patch("secrets.randbits", return_value=7):
            noise = AdaGaussianRandom()
        with mock.patch("os.getpid", return_value=process):
            return exact(noise(tensor(np.zeros(8))))

    assert (drawn_in(os.getpid()) == drawn_in(os.getpid())).all()
    assert (drawn_in(os.getpid()) != drawn_in(os.getpid() + 1)).all()


class RunningRange(Regression):
    def __init__(self):
        super().__init__()
        self.range = ms.Parameter(tensor(1.0), "range", requires_grad=False)

    def construct(self, x, y):
        ops.assign(self.range, 0.9 * self.range + 0.1 * x.abs().max())
        return ops.square(ops.matmul(x / self.range, self.weight) + self.offset - y).mean()


def test_state_in_the_network_voids_epsilon(mode):
    step = step_for(RunningRange(), noise_mech=AdaGaussianRandom())
    with pytest.warns(UserWarning, match="The network wrote to range"):
        step(*batch())
    step(*batch())
    assert step.epsilon(1e-5, 0.01) == math.inf


def test_frozen_weights_do_not(mode):
    network = Regression()
    network.offset.requires_grad = False
    step = step_for(network, noise_mech=AdaGaussianRandom())
    step(*batch())
    assert step.epsilon(1e-5, 0.01) < 1
