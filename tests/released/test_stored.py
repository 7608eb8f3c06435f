"""Files that a release wrote open in every later one. Never regenerate them."""

import json
import shutil
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest

import mindspore_fused as msf
from mindspore_fused import cli
from tests import reference
from tests.numeric import assert_close, exact, tensor

HERE = Path(__file__).parent
GRADIENT = np.array([[0.8, -0.6]])


class Training(ms.nn.Cell):
    """ema_lars_1.ckpt holds this after five steps."""

    def __init__(self):
        super().__init__(auto_prefix=False)
        self.model = ms.nn.Dense(2, 1, tensor([[3, 4]]), has_bias=False)
        momentum = ms.nn.Momentum(self.model.trainable_params(), 0.5, 0.9, 0.1)
        self.lars = msf.nn.LARS(momentum, coefficient=0.1)
        self.ema = msf.nn.EMA(self.model, 0.75, 1, 1, warmup=None)

    def construct(self, gradient):
        self.lars((gradient,))
        self.ema.update()


def test_checkpoint_resumes():
    w, v = np.array([[3.0, 4.0]]), 0
    for step in range(1, 8):
        w, v = reference.lars(w, GRADIENT, v, 0.5, weight_decay=0.1, coefficient=0.1)
        shadow = w if step <= 2 else reference.ema(shadow, w, 0.75)  # noqa: F821
    training = Training()
    assert ms.load_param_into_net(training, ms.load_checkpoint(str(HERE / "ema_lars_1.ckpt"))) == (
        [],
        [],
    )
    for _ in range(2):
        training(tensor(GRADIENT))
    assert_close(training.model.weight, w)
    assert_close(training.ema.averaged_state()["weight"], shadow)
    assert exact(training.lars.global_step) == [7]


def test_benchmark_report_opens_whole(tmp_path, capsys):
    stored, copy = HERE / "bench_1.json", tmp_path / "copy.json"
    assert cli.main(["bench", "--load", str(stored), "--json", str(copy)]) == 0
    assert json.loads(copy.read_text()) == json.loads(stored.read_text())
    assert "| gelu 8x64 +backward" in capsys.readouterr().out


def test_scores_open_whole(tmp_path):
    stored = json.loads((HERE / "ema_scores_1.json").read_text())
    shutil.copy(HERE / "ema_scores_1.json", tmp_path / "ema_scores.json")
    callback = msf.train.EmaEvalCallBack(
        ms.nn.Dense(1, 1), None, None, ms.nn.MSELoss(), start_epoch=3, directory=tmp_path
    )
    with pytest.warns(UserWarning, match=r"ema-2\.ckpt is missing"):
        callback.on_train_begin(None)
    records = {name: getattr(callback, name) for name in ("best", "best_ema", "top_ema")}
    assert {"format": 1, **records} == stored
    assert callback.ema_accuracy == {score["epoch"]: score["top1"] for score in stored["top_ema"]}
