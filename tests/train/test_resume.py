"""A resumed run ends where an unbroken one does, or says why it cannot."""

import json
import warnings
from contextlib import contextmanager

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn
from mindspore.train import CheckpointConfig, ModelCheckpoint

import mindspore_fused as msf
from mindspore_fused.train import EMACallback, EmaEvalCallBack, LossMonitor
from tests.train import job


@contextmanager
def no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


class Run:
    """With stock's ModelCheckpoint. An epoch has four steps."""

    def __init__(self, folder, saves_first=False, **config):
        self.net = job.network()
        self.model = job.model_for(self.net)
        self.callback = EMACallback(msf.nn.EMA(self.net, 0.9, 2, 1))
        self.saver = ModelCheckpoint("run", str(folder), CheckpointConfig(4, **config))
        self.callbacks = [self.callback, self.saver][:: -1 if saves_first else 1]

    def train(self, epochs, **options):
        self.model.train(epochs, job.dataset(), self.callbacks, **options)
        return job.outcome(self.net, self.callback)


@pytest.mark.parametrize(
    ("saves_first", "loads_ema", "file_format"),
    [(False, True, "ckpt"), (True, False, "ckpt"), (True, False, "safetensors")],
)
def test_model_checkpoint(mode, tmp_path, saves_first, loads_ema, file_format):
    first = Run(tmp_path, saves_first, format=file_format)
    with no_warning():
        unbroken = first.train(3)
    assert not first.saver._append_dict
    assert "on_train_step_end" not in {**vars(first.saver), **vars(first.callback)}

    stored = ms.load_checkpoint(str(tmp_path / f"run-1_4.{file_format}"), format=file_format)
    assert stored["ema_step"] == 4
    resumed = Run(tmp_path / "elsewhere" if loads_ema else tmp_path, format=file_format)
    for cell in [resumed.model.train_network, *[resumed.callback.ema] * loads_ema]:
        assert ms.load_param_into_net(cell, stored)[0] == []
    with no_warning():
        np.testing.assert_array_equal(resumed.train(3, initial_epoch=1), unbroken)


def test_resuming_without_the_average_warns(tmp_path):
    Run(tmp_path).train(1)
    resumed = Run(tmp_path / "elsewhere")
    ms.load_checkpoint(str(tmp_path / "run-1_4.ckpt"), resumed.model.train_network)
    with pytest.warns(UserWarning, match=r"starts anew.*load_checkpoint"):
        resumed.train(1)


def test_fine_tuning_in_the_same_folder_is_no_resume(tmp_path):
    Run(tmp_path).train(1)
    tuned = Run(tmp_path)
    ms.load_checkpoint(str(tmp_path / "run-1_4.ckpt"), tuned.net)
    with no_warning():
        tuned.train(1)
    assert tuned.callback.ema.step == 4


def test_loading_the_network_alone(tmp_path):
    Run(tmp_path).train(1)
    resumed = Run(tmp_path)
    ms.load_checkpoint(str(tmp_path / "run-1_4.ckpt"), resumed.net)
    resumed.train(2, initial_epoch=1)
    assert resumed.callback.ema.step == 8


def test_a_new_ema_for_a_second_stage_stays_new(tmp_path):
    class WithoutInit(EMACallback):
        def __init__(self, ema):
            self.ema = ema

    run = Run(tmp_path)
    run.train(1)
    run.callbacks[0] = WithoutInit(msf.nn.EMA(run.net))
    with no_warning():
        run.train(1)
    assert run.callbacks[0].ema.step == 4


def test_checkpoints_that_cannot_hold_the_average(tmp_path):
    two = Run(tmp_path)
    two.callbacks.append(EMACallback(msf.nn.EMA(two.net)))
    with pytest.warns(UserWarning, match="prefix 'ema'"):
        two.train(1)
    with pytest.warns(UserWarning, match="saved_network lacks the EMA"):
        Run(tmp_path, saved_network=nn.Dense(1, 1)).train(1)


def test_the_save_after_an_error_holds_the_average(tmp_path):
    class Fail(ms.Callback):
        def on_train_epoch_end(self, run_context):
            raise OSError("the disk is full")

    run = Run(tmp_path, exception_save=True)
    with pytest.raises(OSError, match="disk"):
        run.model.train(2, job.dataset(), [*run.callbacks, Fail()])
    assert ms.load_checkpoint(str(next(tmp_path.glob("*breakpoint.ckpt"))))["ema_step"] == 4


def resumed_job(folder, epochs, start_epoch=0, loads=True, **options):
    net = job.network()
    model = job.model_for(net)
    if loads:
        ms.load_checkpoint(str(folder / "last.ckpt"), model.train_network)
    callback = EmaEvalCallBack(
        net, None, job.dataset(), job.loss_fn, 0.8, start_epoch=start_epoch, directory=folder
    )
    model.train(epochs, job.dataset(), [callback, LossMonitor(range(99), 3, 4)], **options)
    return net, callback


def test_initial_epoch(tmp_path, capsys):
    job.train(tmp_path, 2)
    (tmp_path / ".saving-killed").mkdir()
    with no_warning():
        resumed = resumed_job(tmp_path, 3, initial_epoch=2)
    assert "epoch: 2/3, step: 4/4" in capsys.readouterr().out
    assert not list(tmp_path.glob(".saving*"))
    unbroken = job.train(tmp_path / "unbroken", 3)
    np.testing.assert_array_equal(job.outcome(*resumed), job.outcome(*unbroken))
    assert resumed[1].ema_accuracy == unbroken[1].ema_accuracy


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("name", "damaged"),
    [
        ("ema_scores.json", b""),
        ("ema_scores.json", b"[]"),
        ("ema_scores.json", b"\xff"),
        ("ema_scores.json", b'{"format": 2}'),
        ("ema_scores.json", json.dumps({"format": 1, "best": {}}).encode()),
        ("ema-0.ckpt", b""),
        ("ema-0.ckpt", b"not a checkpoint"),
    ],
)
def test_a_damaged_file_is_named_and_nothing_is_overwritten(tmp_path, name, damaged):
    job.train(tmp_path, 1)
    (tmp_path / name).write_bytes(damaged)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=name):
        resumed_job(tmp_path, 1, start_epoch=1)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("removed", "options", "said"),
    [
        ("ema_scores.json", {"start_epoch": 2}, r"ema_scores\.json is missing"),
        ("ema-1.ckpt", {"start_epoch": 2}, r"ema-1\.ckpt is missing"),
        ("ema_best.ckpt", {}, "start_epoch should be 2"),
        ("ema_best.ckpt", {"start_epoch": 1}, r"last\.ckpt is from epoch 1"),
        ("ema_best.ckpt", {"start_epoch": 2, "loads": False}, r"differ from .*last\.ckpt"),
    ],
)
def test_an_inexact_resume_warns_before_it_writes(tmp_path, removed, options, said):
    job.train(tmp_path, 2)
    (tmp_path / removed).unlink()
    before = contents(tmp_path)
    with no_warning(), pytest.raises(UserWarning, match=said):
        resumed_job(tmp_path, 1, **options)
    assert contents(tmp_path) == before


def test_a_bad_directory_is_found_before_the_first_step(tmp_path):
    (tmp_path / "file").touch()
    net = job.network()
    callback = EmaEvalCallBack(net, None, job.dataset(), job.loss_fn, directory=tmp_path / "file/a")
    with pytest.raises(OSError, match="file/a"):
        job.model_for(net).train(1, job.dataset(), callback)
    assert callback.ema.step == 0
