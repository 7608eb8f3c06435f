"""FusedOptimizer under MindSpore's train cells and `Model.train`."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import mint, nn

import mindspore_fused as msf
from tests.backends import BEST_CPU
from tests.numeric import assert_all_close, exact
from tests.train import job
from tests.train.test_skipped_steps import LossScaleOnCpu


def outcome(net, fused):
    return [*net.get_parameters(), *fused.ema.ema_params]


def by_hand(batches):
    net = job.network()
    fused, loss = job.fused_adamw(net), nn.WithLossCell(net, job.loss_fn)
    for batch in batches:
        fused(ms.grad(loss, None, fused.parameters)(*batch))
    return exact(outcome(net, fused))


@pytest.fixture(scope="module")
def one_epoch():
    return by_hand(job.dataset().create_tuple_iterator(num_epochs=1))


CELLS = {
    "plain": nn.TrainOneStepCell,
    "loss scale": lambda *both: LossScaleOnCpu(*both, nn.DynamicLossScaleUpdateCell(1024, 2, 2)),
}


@pytest.mark.parametrize("cell", CELLS)
def test_train_cells(one_epoch, mode, cell):
    net = job.network()
    fused = job.fused_adamw(net)
    step = CELLS[cell](nn.WithLossCell(net, job.loss_fn), fused)
    with BEST_CPU.running("AdamStepEma"):
        for batch in job.dataset().create_tuple_iterator(num_epochs=1):
            step(*batch)
        assert_all_close(outcome(net, fused), one_epoch, arithmetic=1e-4)


def test_model_train(one_epoch, mode):
    net = job.network()
    fused = job.fused_adamw(net)
    with BEST_CPU.running("AdamStepEma"):
        ms.Model(net, job.loss_fn, fused).train(1, job.dataset())
        assert_all_close(outcome(net, fused), one_epoch, arithmetic=1e-4)


def test_stock_callbacks_find_the_rate_of_a_mint_optimizer(mode):
    net, seen = job.network(), []
    fused = job.fused_adamw(net)

    def stop_after_two(rate, step):
        seen.append((fused.global_step.item(), exact(net[0].weight).tobytes()))
        return rate if step < 2 else 0.0

    callbacks = [ms.train.LearningRateScheduler(stop_after_two)]
    ms.Model(net, job.loss_fn, fused).train(1, job.dataset(), callbacks)
    steps, weights = zip(*seen)
    assert steps == (1, 2, 3, 4)
    assert weights[0] != weights[1] == weights[2] == weights[3]
    assert fused.get_lr().item() == 0


@pytest.mark.parametrize("optimizer", [mint.optim.AdamW, nn.Adam])
def test_compiled_code_reads_the_count(optimizer):
    net = job.network()
    fused = msf.nn.FusedOptimizer(optimizer(net.trainable_params()))

    @ms.jit
    def step(*grads):
        fused(grads)
        return fused.global_step * 1

    grads = [ms.ops.ones_like(weight) for weight in fused.parameters]
    assert [step(*grads).item() for _ in range(2)] == [1, 2]


@pytest.mark.parametrize("optimizer", [mint.optim.AdamW, nn.Adam])
def test_a_callback_leaves_out_the_steps_that_it_skips(mode, optimizer):
    net, (x, y) = job.network(), job.arrays()
    x[9, 0] = np.nan
    data = ms.dataset.NumpySlicesDataset((x, y), shuffle=False).batch(8)
    fused = msf.nn.FusedOptimizer(optimizer(net.trainable_params()), skip_nonfinite=True)
    ema = msf.nn.EMA(net, update_every=1)
    ms.Model(net, job.loss_fn, fused).train(1, data, [msf.train.EMACallback(ema)])
    assert ema.step.asnumpy() == 3
    assert all(np.isfinite(weight).all() for weight in exact(net.trainable_params()))
