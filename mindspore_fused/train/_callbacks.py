"""Callbacks that act at each step."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from mindspore import Tensor
from mindspore.train import Callback, RunContext

from mindspore_fused.nn import EMA
from mindspore_fused.ops import _checks as check


class EMACallback(Callback):
    """Calls `ema.update()` after each step."""

    def __init__(self, ema: EMA) -> None:
        if not isinstance(ema, EMA):
            raise TypeError(f"ema must be a mindspore_fused.nn.EMA, not {type(ema).__name__}")
        self.ema = ema
        self._last_step = 0

    def on_train_epoch_begin(self, run_context: RunContext) -> None:
        self._last_step = run_context.original_args().cur_step_num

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

    def on_train_step_end(self, run_context: RunContext) -> None:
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
