"""A callback that averages a network, evaluates both versions, and keeps checkpoints."""

from __future__ import annotations

import os
from typing import Any

import mindspore as ms
from mindspore import communication, nn
from mindspore.train import Model, RunContext

from mindspore_fused._runtime import Extents, extent, forget_graphs, why_unwritable
from mindspore_fused.nn import EMA
from mindspore_fused.nn._model_tensors import model_tensors, overwrite
from mindspore_fused.ops import _checks as check
from mindspore_fused.train._callbacks import EMACallback, epochs_done, run_value
from mindspore_fused.train._run_files import RunFiles, Score, Scores


class EmaEvalCallBack(EMACallback):
    """Averages `network` at a constant `decay`, and evaluates it and its average after each epoch.

    `best`, `best_ema` and `top_ema` (the ten best epochs) rank by top-1 accuracy. Rank 0 writes
    `ema_best.ckpt`, and every `save_epoch` epochs `ema-<epoch>.ckpt`, `ema_last.ckpt` and
    `last.ckpt`. Given a `start_epoch`, or `Model.train` an `initial_epoch`, it continues from the
    files in `directory`.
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
        self._files = RunFiles(directory)
        self._has_begun = False
        self._keep(Scores())
        if ema_network is not None:
            _require_twin(network, ema_network)

    def _keep(self, scores: Scores) -> None:
        self.best, self.best_ema = scores.best, scores.best_ema
        self.top_ema, self.ema_accuracy = scores.top_ema, scores.ema_accuracy
        self.best_accuracy, self.best_epoch = _accuracy_and_epoch(scores.best)
        self.best_ema_accuracy, self.best_ema_epoch = _accuracy_and_epoch(scores.best_ema)

    def on_train_begin(self, run_context: RunContext) -> None:
        super().on_train_begin(run_context)
        if not self._has_begun:
            if self.ema._is_untouched():
                self.ema.copy_params_from_model_to_ema()  # Weights may have been loaded meanwhile.
            if self._epoch > 0:
                self._resume(run_context)
        self._has_begun = True

    def on_train_epoch_begin(self, run_context: RunContext) -> None:
        super().on_train_epoch_begin(run_context)
        if self._epoch == 0 and epochs_done(run_context) > 0:  # Only now is initial_epoch known.
            self._epoch = epochs_done(run_context)
            self._resume(run_context)
        if _is_first_worker():
            self._files.prepare()

    def _on_resume(self, run_context: RunContext) -> None:
        if self._epoch == epochs_done(run_context) == 0:  # last.ckpt, but no start_epoch?
            self._files.check_weights(run_value(run_context, "train_network"), -1)

    def _resume(self, run_context: RunContext) -> None:
        self._keep(self._files.load_scores())
        if self.ema._step == 0:  # Else it came from a checkpoint, along with the weights.
            self._files.load_average(self.ema, self._epoch - 1)
            if (network := run_value(run_context, "train_network")) is not None:
                self._files.check_weights(network, self._epoch - 1)

    def on_train_epoch_end(self, run_context: RunContext) -> None:
        live, averaged = self._evaluate(self._network), self._evaluate_average()
        best = max(self.best or live, live, key=_top1)
        best_ema = max(self.best_ema or averaged, averaged, key=_top1)
        earlier = [score for score in self.top_ema if score["epoch"] != self._epoch]
        top = sorted([*earlier, averaged], key=_top1, reverse=True)[:10]
        scores = Scores(best, best_ema, top, {**self.ema_accuracy, self._epoch: _top1(averaged)})
        self._keep(scores)
        if _is_first_worker():
            for name, score, record in (("", live, best), ("EMA ", averaged, best_ema)):
                print(
                    f"epoch: {self._epoch}, {name}loss: {score['loss']:.6g}, "
                    f"top-1: {score['top1']:.4f}, top-5: {score['top5']:.4f}, "
                    f"best top-1: {record['top1']:.4f} at epoch {record['epoch']}",
                    flush=True,
                )
            is_due = (self._epoch + 1) % self._save_every == 0
            network = run_context.original_args().train_network if is_due else None
            average = self.ema.averaged_state()
            self._files.save(average, scores, best_ema is averaged, self._epoch, network)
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
        _set_apart(self._ema_network, self._network)
        overwrite(model_tensors(self._ema_network), list(self.ema.averaged_state().values()))
        return self._evaluate(self._ema_network)


def _is_first_worker() -> bool:
    return not communication.GlobalComm.INITED or communication.get_rank() == 0


class _Top5(ms.train.Top5CategoricalAccuracy):
    """Stock's fails on fewer than five classes."""

    def update(self, *inputs: Any) -> None:
        self.k = min(5, inputs[0].shape[-1])
        super().update(*inputs)


def _metrics() -> dict[str, Any]:
    return {"loss": ms.train.Loss(), "top1": ms.train.Top1CategoricalAccuracy(), "top5": _Top5()}


def _accuracy_and_epoch(score: Score | None) -> tuple[float, int]:
    return (score["top1"], int(score["epoch"])) if score else (0.0, 0)


def _top1(score: Score) -> float:
    return score["top1"]


def _require_twin(network: nn.Cell, ema_network: nn.Cell) -> None:
    live, twin = ([t.live for t in model_tensors(cell)] for cell in (network, ema_network))
    if [t.shape for t in live] != [t.shape for t in twin]:
        raise ValueError("ema_network must have the same tensors as network, in the same order")
    if set(map(id, live)) & set(map(id, twin)):
        raise ValueError("ema_network shares tensors with network. Pass a separate copy, or None")


def _set_apart(twin: nn.Cell, network: nn.Cell) -> None:
    """Gives the twin memory of its own. Two models that are loaded from one dict share theirs."""
    taken, has_moved = Extents(), False
    for tensor in model_tensors(network):
        if not taken.overlapping(own := extent(tensor.live)):
            taken.add(own, tensor)
    for tensor in model_tensors(twin):
        if why_unwritable(tensor.live) or taken.overlapping(extent(tensor.live)):
            has_moved = True
            tensor.move_to_own_memory(tensor.live)
    if has_moved:
        forget_graphs([twin])
