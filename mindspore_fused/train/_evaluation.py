"""A callback that averages a network, evaluates both versions, and keeps checkpoints."""

from __future__ import annotations

import json
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

import mindspore as ms
from mindspore import communication, nn
from mindspore.train import Model, RunContext

from mindspore_fused.nn import EMA
from mindspore_fused.nn._model_tensors import model_tensors, overwrite
from mindspore_fused.ops import _checks as check
from mindspore_fused.train._callbacks import EMACallback

Score = dict[str, float]  # epoch, loss, top1, top5

_SCORES = "ema_scores.json"
_SCORES_FORMAT = 1


class EmaEvalCallBack(EMACallback):
    """Averages `network` at a constant `decay`, and evaluates it and its average after each epoch.

    `best`, `best_ema` and `top_ema` (the ten best epochs) rank by top-1 accuracy. Rank 0 writes
    `ema_best.ckpt`, and every `save_epoch` epochs `ema-<epoch>.ckpt`, `ema_last.ckpt` and
    `last.ckpt`. Given a `start_epoch`, it continues from the files in `directory`.
    """

    def __init__(
        self,
        network: nn.Cell,
        ema_network: nn.Cell | None,
        eval_dataset: Any,
        loss_fn: nn.Cell,
        decay: float = 0.999,
        save_epoch: int = 1,
        dataset_sink_mode: bool = True,
        start_epoch: int = 0,
        *,
        directory: str | os.PathLike[str] = ".",
    ) -> None:
        decay = check.number("decay", decay, 0, 1)
        super().__init__(EMA(network, decay, None, 1, warmup=None))
        self._network, self._ema_network = network, ema_network
        self._models = {
            cell: Model(cell, loss_fn, metrics=_metrics())
            for cell in (network, ema_network)
            if cell is not None
        }
        self._dataset, self._sinks = eval_dataset, dataset_sink_mode
        self._save_every = check.count("save_epoch", save_epoch, 1)
        self._epoch = check.count("start_epoch", start_epoch, 0)
        self._directory = Path(directory)
        self._has_begun = False
        self.best: Score | None = None
        self.best_ema: Score | None = None
        self.top_ema: list[Score] = []
        if ema_network is not None:
            _require_twin(network, ema_network)

    def on_train_begin(self, run_context: RunContext) -> None:
        if not self._has_begun:
            self.ema.copy_params_from_model_to_ema()  # Weights may have been loaded meanwhile.
            if self._epoch > 0:
                self._resume()
        self._has_begun = True

    def _resume(self) -> None:
        paths = [
            self._directory / name for name in (f"ema-{self._epoch - 1}.ckpt", "ema_last.ckpt")
        ]
        found = next(filter(Path.exists, paths), None)
        if found != paths[0]:
            instead = found or "the network's weights"
            warnings.warn(f"{paths[0]} is missing: the average starts from {instead}", stacklevel=2)
        if found:
            self.ema.load_averaged_state(ms.load_checkpoint(str(found)))
        if (path := self._directory / _SCORES).exists():
            scores = json.loads(path.read_text())
            if scores.get("format") != _SCORES_FORMAT:
                raise ValueError(f"{path} has format {scores.get('format')}, not {_SCORES_FORMAT}")
            self.best, self.best_ema = scores["best"], scores["best_ema"]
            self.top_ema = scores["top_ema"]

    def on_train_epoch_end(self, run_context: RunContext) -> None:
        live, averaged = self._evaluate(self._network), self._evaluate_average()
        self.best = max(self.best or live, live, key=_top1)
        self.best_ema = max(self.best_ema or averaged, averaged, key=_top1)
        earlier = [score for score in self.top_ema if score["epoch"] != self._epoch]
        self.top_ema = sorted([*earlier, averaged], key=_top1, reverse=True)[:10]
        if not communication.GlobalComm.INITED or communication.get_rank() == 0:
            for name, score, best in (("", live, self.best), ("EMA ", averaged, self.best_ema)):
                print(
                    f"epoch: {self._epoch}, {name}loss: {score['loss']:.6g}, "
                    f"top-1: {score['top1']:.4f}, top-5: {score['top5']:.4f}, "
                    f"best top-1: {best['top1']:.4f} at epoch {best['epoch']}",
                    flush=True,
                )
            self._save(run_context.original_args().train_network, self.best_ema is averaged)
        self._epoch += 1

    def _evaluate(self, cell: nn.Cell) -> Score:
        modes = [(part, part.training) for _, part in cell.cells_and_names()]
        try:
            found = self._models[cell].eval(self._dataset, dataset_sink_mode=self._sinks)
        finally:
            for part, was_training in modes:  # Parents come first, so frozen children stay frozen.
                part.set_train(was_training)
        return {"epoch": self._epoch, **{name: float(value) for name, value in found.items()}}

    def _evaluate_average(self) -> Score:
        if self._ema_network is None:
            with self.ema.averaged():
                return self._evaluate(self._network)
        overwrite(model_tensors(self._ema_network), list(self.ema.averaged_state().values()))
        return self._evaluate(self._ema_network)

    def _save(self, train_network: nn.Cell, is_best: bool) -> None:
        average = self.ema.averaged_state()
        files: dict[str, Any] = {"ema_best.ckpt": average} if is_best else {}
        if (self._epoch + 1) % self._save_every == 0:
            files |= {f"ema-{self._epoch}.ckpt": average, "ema_last.ckpt": average}
            files["last.ckpt"] = train_network  # Last, so that its average is always there.
        scores = {"best": self.best, "best_ema": self.best_ema, "top_ema": self.top_ema}

        self._directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=self._directory) as staging:
            for name, content in files.items():
                ms.save_checkpoint(content, str(Path(staging, name)))
            Path(staging, _SCORES).write_text(json.dumps({"format": _SCORES_FORMAT, **scores}))
            for name in (*files, _SCORES):
                os.replace(Path(staging, name), self._directory / name)


def _metrics() -> dict[str, Any]:
    return {
        "loss": ms.train.Loss(),
        "top1": ms.train.Top1CategoricalAccuracy(),
        "top5": ms.train.Top5CategoricalAccuracy(),
    }


def _top1(score: Score) -> float:
    return score["top1"]


def _require_twin(network: nn.Cell, ema_network: nn.Cell) -> None:
    live, twin = ([t.live for t in model_tensors(cell)] for cell in (network, ema_network))
    if [t.shape for t in live] != [t.shape for t in twin]:
        raise ValueError("ema_network must have the same tensors as network, in the same order")
    if set(map(id, live)) & set(map(id, twin)):
        raise ValueError("ema_network shares tensors with network. Pass a separate copy, or None")
