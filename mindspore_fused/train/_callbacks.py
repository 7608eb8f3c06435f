"""Callbacks that act at each step."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from mindspore import Tensor, nn
from mindspore.train import Callback, RunContext

from mindspore_fused.nn import EMA
from mindspore_fused.ops import _checks as check
from mindspore_fused.train._skipped_steps import StepWatcher
from mindspore_fused.train._stock_checkpoints import (
    resume_from,
    save_after,
    save_with,
    savers_among,
)


def run_value(run_context: RunContext | None, name: str) -> Any:
    """None if a loop of the user's own, which calls the callback, does not give it."""
    return getattr(run_context.original_args(), name, None) if run_context else None


def epochs_done(run_context: RunContext | None) -> int:
    """At the start of an epoch. They include `Model.train`'s `initial_epoch`."""
    return int(run_value(run_context, "cur_epoch_num") or 1) - 1


class EMACallback(Callback):
    """Calls `ema.update()` after each step that the optimizer took.

    A ModelCheckpoint in the same run saves the EMA too, and a run that is resumed from one of its
    files gets the EMA back.
    """

    # Of the run that is under way. A subclass need not call __init__.
    _watcher: StepWatcher | None = None
    _undo: ExitStack | None = None  # Of what the run has changed in other callbacks.
    _is_first_epoch = False

    def __init__(self, ema: EMA) -> None:
        if not isinstance(ema, EMA):
            raise TypeError(f"ema must be a mindspore_fused.nn.EMA, not {type(ema).__name__}")
        ema._require_unclaimed()
        self.ema = ema
        self._last_step = 0

    def on_train_begin(self, run_context: RunContext) -> None:
        self.ema._require_unclaimed()
        network = run_value(run_context, "train_network")
        if network is None:
            return
        self._watcher = StepWatcher(network, self.ema._shadows.model.trainable_params())
        self._undo, self._is_first_epoch = ExitStack(), True
        callbacks = list(run_value(run_context, "list_callback") or ())
        save_with(savers_among(callbacks), self.ema, network, self._undo)
        averaging = [callback for callback in callbacks if isinstance(callback, EMACallback)]
        if averaging[-1:] == [self] and (early := savers_among(callbacks[: callbacks.index(self)])):
            save_after(self, early, self._undo)
        if not self._watcher.follows_a_run() and (
            self._watcher.steps_taken() > 0 or not self._watcher.can_count
        ):
            self._look_for_average(run_context, network)

    def _look_for_average(self, run_context: RunContext, loaded: nn.Cell) -> None:
        if self.ema._is_untouched():
            savers = savers_among(run_value(run_context, "list_callback") or ())
            if path := resume_from(savers, self.ema, loaded):
                print(f"{type(self).__name__}: the average continues from {path}", flush=True)

    def __exit__(self, *error: Any) -> None:
        if self._undo and self._watcher:
            self._undo.__exit__(*error)
            if error[0] is None:
                self._watcher.end_run()

    def on_train_epoch_begin(self, run_context: RunContext) -> None:
        self._last_step = run_context.original_args().cur_step_num
        # Only now is initial_epoch known, and has every callback that restores a run done so.
        if self._is_first_epoch and self._watcher and not self._watcher.follows_a_run():
            if epochs_done(run_context) > 0:
                self._look_for_average(run_context, self.ema._shadows.model)
            if epochs_done(run_context) > 0 or self._watcher.steps_taken() > 0:
                self._on_resume(run_context)
        self._is_first_epoch = False

    def _on_resume(self, run_context: RunContext) -> None:
        if self.ema._is_untouched():
            warnings.warn(
                "this run continues an earlier one, but the average starts anew. To resume it, "
                "save the EMA too, and load it: ms.load_checkpoint(file, ema)",
                stacklevel=2,
            )

    def on_train_step_begin(self, run_context: RunContext) -> None:
        # The count shows what happens. The sink flag does not: some devices and modes ignore it.
        step = run_context.original_args().cur_step_num
        if step - self._last_step > 1:
            raise RuntimeError(
                f"under dataset sinking {type(self).__name__} sees one step in "
                f"{step - self._last_step}, and would average at the wrong rate. Train with "
                "dataset_sink_mode=False or sink_size=1, or call ema.update() in the train cell"
            )
        self._last_step = step
        if self._watcher:
            self._watcher.begin_step()

    def on_train_step_end(self, run_context: RunContext) -> None:
        if not (self._watcher and self._watcher.was_skipped()):
            self.ema.update()


class LossMonitor(Callback):
    """Prints epoch, step, loss and rate every `per_print_times` steps, and stops on NaN or inf.

    `lr_array` holds the rate of every step since epoch 0. `per_print_times=0` prints nothing.
    """

    def __init__(
        self,
        lr_array: Sequence[float] | np.ndarray | Tensor,
        total_epochs: int,
        per_print_times: int = 1,
        start_epoch: int = 0,
    ) -> None:
        rates = lr_array.asnumpy() if isinstance(lr_array, Tensor) else lr_array
        self._rates = np.asarray(rates, np.float64).ravel()
        if self._rates.size == 0:
            raise ValueError("lr_array must hold at least one rate")
        self._total_epochs = check.count("total_epochs", total_epochs, 0)
        self._print_every = check.count("per_print_times", per_print_times, 0)
        self._epoch = check.count("start_epoch", start_epoch, 0)
        self._last_step = 0

    def on_train_epoch_begin(self, run_context: RunContext) -> None:
        self._last_step = run_context.original_args().cur_step_num
        self._epoch = self._epoch or epochs_done(run_context)

    def on_train_epoch_end(self, run_context: RunContext) -> None:
        self._epoch += 1

    def on_train_step_end(self, run_context: RunContext) -> None:
        run = run_context.original_args()
        step = (run.cur_step_num - 1) % run.batch_num + 1
        where = f"epoch: {self._epoch}/{self._total_epochs}, step: {step}/{run.batch_num}"
        loss = _mean_loss(run.net_outputs)
        if not math.isfinite(loss):
            raise ValueError(f"{where}: the loss is {loss}, so training stops")
        # Under dataset sinking the count moves by several steps at once.
        every, before, self._last_step = self._print_every, self._last_step, run.cur_step_num
        if every and run.cur_step_num // every > before // every:
            rate = self._rates[min(self._epoch * run.batch_num + step, self._rates.size) - 1]
            print(f"{where}, loss: {loss:.6g}, lr: {rate:.6g}", flush=True)


def _mean_loss(outputs: object) -> float:
    loss = outputs[0] if isinstance(outputs, (tuple, list)) else outputs
    values = loss.asnumpy() if isinstance(loss, Tensor) else np.asarray(loss)
    return float(values.astype(np.float64).mean())
