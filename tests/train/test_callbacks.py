from types import SimpleNamespace

import mindspore as ms
import numpy as np
import pytest

import mindspore_fused as msf
from mindspore_fused.train import EMACallback, EmaEvalCallBack, LossMonitor
from tests.nn.test_ema import CONSTANT
from tests.numeric import FLOATS, assert_all_close, exact, tensor
from tests.train import job


class Float64Average(ms.Callback):
    def __init__(self, net, decay):
        self.weights, self.decay = net.trainable_params(), decay
        self.shadows = exact(self.weights)

    def on_train_step_end(self, run_context):
        pairs = zip(self.shadows, exact(self.weights))
        self.shadows = [self.decay * s + (1 - self.decay) * w for s, w in pairs]


@pytest.mark.parametrize("sinks", [False, True])
def test_ema_callback_sees_every_step(mode, sinks):
    """A CPU never sinks, whatever the flag says."""
    net = job.network()
    ema, want = msf.nn.EMA(net, 0.9, **CONSTANT), Float64Average(net, 0.9)
    job.model_for(net).train(2, job.dataset(), [EMACallback(ema), want], dataset_sink_mode=sinks)
    assert_all_close(list(ema.averaged_state().values()), want.shadows)


def context(**values):
    return SimpleNamespace(original_args=lambda: SimpleNamespace(**values))


def test_ema_callback_refuses_sinking():
    callback = EMACallback(msf.nn.EMA(job.network()))
    callback.on_train_epoch_begin(context(cur_step_num=0))
    with pytest.raises(RuntimeError, match=r"one step in 4.*dataset_sink_mode=False"):
        callback.on_train_step_begin(context(cur_step_num=4))


def scores_of(path):
    net, (x, y) = job.network(), job.arrays()
    assert ms.load_param_into_net(net, ms.load_checkpoint(str(path)))[0] == []
    logits = exact(net(tensor(x)))
    own = logits[np.arange(len(y)), y]
    rank = (logits > own[:, None]).sum(1)
    loss = (np.log(np.exp(logits).sum(1)) - own).mean()
    return {"loss": loss, "top1": (rank < 1).mean(), "top5": (rank < 5).mean()}


@pytest.mark.parametrize("has_twin", [False, True])
def test_evaluates_and_saves(mode, tmp_path, has_twin):
    twin = job.network() if has_twin else None
    net, callback = job.train(tmp_path, 12, save_epoch=6, ema_network=twin)
    names = ["ema-11", "ema-5", "ema_best", "ema_last", "last"]
    files = sorted(path.name for path in tmp_path.iterdir())
    assert files == sorted([*(f"{name}.ckpt" for name in names), "ema_scores.json"])

    best = callback.best_ema
    assert best == pytest.approx({"epoch": best["epoch"], **scores_of(tmp_path / "ema_best.ckpt")})
    assert best == callback.top_ema[0]
    assert len({score["epoch"] for score in callback.top_ema}) == 10
    assert sorted(callback.top_ema, key=lambda score: -score["top1"]) == callback.top_ema
    assert callback.best["top1"] >= scores_of(tmp_path / "last.ckpt")["top1"] > 0.5
    assert "moments.0.weight" in ms.load_checkpoint(str(tmp_path / "last.ckpt"))
    assert net.training

    plain = job.network()
    want = Float64Average(plain, 0.8)
    job.model_for(plain).train(12, job.dataset(), want)
    saved = ms.load_checkpoint(str(tmp_path / "ema_last.ckpt"))
    assert_all_close([saved[p.name] for p in net.get_parameters()], want.shadows)


def test_failed_save_leaves_the_old_files(tmp_path, monkeypatch):
    job.train(tmp_path, 1)
    before, save = {path: path.read_bytes() for path in tmp_path.iterdir()}, ms.save_checkpoint

    def fill_the_disk(content, path):
        save(content, path)
        if path.endswith("/last.ckpt"):
            raise OSError("No space left on device")

    monkeypatch.setattr(ms, "save_checkpoint", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        job.train(tmp_path, 2, start_epoch=1)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_resuming_without_files_warns(tmp_path):
    callback = EmaEvalCallBack(
        job.network(), None, job.dataset(), job.loss_fn, start_epoch=3, directory=tmp_path
    )
    with pytest.warns(UserWarning, match=r"ema-2\.ckpt is missing"):
        callback.on_train_begin(None)


def test_ema_network_must_be_a_copy():
    net = job.network()
    with pytest.raises(ValueError, match="ema_network shares"):
        EmaEvalCallBack(net, net, job.dataset(), job.loss_fn)


@pytest.mark.parametrize(
    ("every", "want"), [(0, []), (3, [("1/3", "3/4", 6), ("2/3", "2/4", 9)])], ids=["silent", "3"]
)
def test_loss_monitor_prints(capsys, every, want):
    monitor = LossMonitor(np.arange(12), 3, every, start_epoch=1)
    job.model_for(job.network()).train(2, job.dataset(), monitor)
    lines = [line.split(", ") for line in capsys.readouterr().out.splitlines()]
    assert [(epoch, step, rate) for epoch, step, _, rate in lines] == [
        (f"epoch: {epoch}", f"step: {step}", f"lr: {rate}") for epoch, step, rate in want
    ]


@pytest.mark.parametrize("dtype", [*FLOATS, ms.float64], ids=str)
@pytest.mark.parametrize("loss", [np.nan, np.inf])
def test_loss_monitor_stops(loss, dtype):
    step = context(cur_step_num=2, batch_num=4, net_outputs=(tensor(loss, dtype), False))
    with pytest.raises(ValueError, match=f"step: 2/4: the loss is {loss}"):
        LossMonitor([0.1], 1, 0).on_train_step_end(step)


def test_networks_that_were_loaded_from_one_dict(mode, tmp_path):
    net, twin, stored = job.network(), job.network(), job.network().parameters_dict()
    callback = EmaEvalCallBack(net, twin, job.dataset(), job.loss_fn, 0.8, directory=tmp_path)
    for cell in (net, twin):
        ms.load_param_into_net(cell, stored)
    job.model_for(net).train(2, job.dataset(), callback)
    alone = job.train(tmp_path / "alone", 2)
    np.testing.assert_array_equal(job.outcome(net, callback), job.outcome(*alone))
    assert callback.best_ema == alone[1].best_ema
    assert_all_close(list(twin.get_parameters()), exact(callback.ema.ema_params))


def test_two_classes_and_the_members_of_the_copied_callback(tmp_path):
    x, _ = job.arrays()
    data = ms.dataset.NumpySlicesDataset((x, np.int32(x[:, 0] > 0)), shuffle=False).batch(8)
    net = ms.nn.Dense(4, 2, "ones", "ones")
    callback = EmaEvalCallBack(net, None, data, job.loss_fn, 0.8, directory=tmp_path)
    assert (callback.best_accuracy, callback.best_ema_epoch, callback.ema_accuracy) == (0, 0, {})
    job.model_for(net).train(12, data, callback)
    assert callback.best["top5"] == 1
    assert list(callback.ema_accuracy) == list(range(12))
    assert callback.best_ema_accuracy == max(callback.ema_accuracy.values()) > 0.8
    assert callback.best_ema_epoch == max(callback.ema_accuracy, key=callback.ema_accuracy.get)
    assert callback.best_accuracy == callback.best["top1"]
    assert callback.best_epoch == callback.best["epoch"]
