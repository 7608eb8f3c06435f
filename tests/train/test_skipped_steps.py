"""A step that the optimizer skips is not averaged."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops
from mindspore.experimental import optim

import mindspore_fused as msf
from tests.nn.test_ema import CONSTANT, shadow


class Uncounted(nn.Optimizer):
    def construct(self, grads):
        return ops.assign_sub(self.parameters[0], grads[0] * self.learning_rate)


OPTIMIZERS = {
    "stock": lambda params: nn.SGD(params, 1.0),
    "lars": lambda params: msf.nn.LARS(nn.SGD(params, 1.0), lars_filter=lambda _: False),
    "experimental": lambda params: optim.Adam(params, 1.0, eps=1e-12),
    "uncounted": lambda params: Uncounted(1.0, params),
}


class Guarded(nn.Cell):
    def __init__(self, model, optimizer):
        super().__init__(auto_prefix=False)
        self.model, self.optimizer = model, optimizer

    def construct(self, x):
        if ops.isfinite(x).all():
            self.optimizer((x,))
        return x


class LossScaleOnCpu(nn.TrainOneStepWithLossScaleCell):
    """Stock's reads the overflow from a register of the device."""

    def start_overflow_check(self, pre_cond, compute_input):
        return False, compute_input

    def get_overflow_status(self, status, compute_output):
        return ~ops.isfinite(compute_output[0]).all()


def train(make_step, optimizer, inputs):
    """Each finite input takes 1 off the weight. Returns the EMA's steps, and its average."""
    model = nn.Dense(1, 1, "zeros", has_bias=False)
    ema = msf.nn.EMA(model, 0.5, **CONSTANT)
    step = make_step(model, OPTIMIZERS[optimizer](model.trainable_params()))
    data = ms.dataset.NumpySlicesDataset(np.float32(inputs)[:, None], shuffle=False).batch(1)
    ms.Model(step).train(1, data, msf.train.EMACallback(ema))
    return ema.step.item(), pytest.approx(shadow(ema, model.weight.name), abs=1e-4)


INPUTS = [np.inf, 1, np.inf, np.inf, 1, np.inf]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_train_cell_of_the_users(mode, optimizer):
    assert train(Guarded, optimizer, INPUTS) == (2, -1.25)


@pytest.mark.parametrize("optimizer", ["stock", "uncounted"])
def test_loss_scaling(mode, optimizer):
    def scaled(model, optimizer):
        return LossScaleOnCpu(model, optimizer, ms.Tensor(2.0))

    assert train(scaled, optimizer, INPUTS) == (2, -1.25)


def test_an_optimizer_that_counts_every_call():
    class Accumulating(Guarded):
        def construct(self, x):
            ops.assign_add(self.optimizer.global_step, self.optimizer.global_step_increase_tensor)
            return super().construct(x)

    assert train(Accumulating, "uncounted", INPUTS) == (2, -1.25)


def test_an_optimizer_that_is_never_called():
    class ByHand(Guarded):
        def construct(self, x):
            return ops.assign_sub(self.model.weight, x)

    assert train(ByHand, "stock", [1, 1]) == (2, -1.25)


def test_a_step_at_a_rate_of_zero_is_a_step():
    assert train(Guarded, "stock", [0, 0]) == (2, 0)
