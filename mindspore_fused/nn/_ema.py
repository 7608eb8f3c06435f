"""An exponential moving average of a model's weights."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from mindspore import Parameter, ParameterTuple, Tensor, nn

from mindspore_fused._runtime import compiling, is_eager, staged, uninterrupted
from mindspore_fused.nn._ema_schedule import STEADY, SWAPPED, Schedule
from mindspore_fused.nn._ema_shadows import Pairs, Shadows
from mindspore_fused.nn._model_tensors import are_equal, overwrite
from mindspore_fused.nn._scalars import as_setting, store
from mindspore_fused.nn._state import (
    FullPrecision,
    as_typed,
    hold,
    recall,
    require_whole_weights,
    state,
    write,
    write_all,
)
from mindspore_fused.nn._swap import Swap
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._copy import copy_into
from mindspore_fused.ops._ema import average
from mindspore_fused.ops._numbers import as_number

_SAVED_WHILE_SWAPPED = (
    "the checkpoint that this EMA was loaded from was saved inside averaged() or after "
    "synchronize(). Any weights of the model in it are the average, and not the live ones. "
    "Take those from a checkpoint that was saved outside"
)
_UPDATED_TWICE = (
    "a FusedOptimizer updates this EMA in its step, so update() or an EMACallback would do it "
    "twice. Leave that out, or the optimizer's ema argument"
)
_TAKEN_OVER = (
    "this optimizer's EMA has since been given to another FusedOptimizer, which updates it"
)


class EMA(FullPrecision, nn.Cell):
    """Keeps shadows of a model's tensors. Call `update()` after each optimizer step.

    It acts on every `update_every`th call. Through `update_after_step`, and once more, it copies
    the model. Then it averages, with a decay that `warmup` raises to `beta`. `buffers` says whether
    to "average", "copy" or "ignore" what is not trained. Tensors in `ignore_names` stay live.
    """

    _counts_on_device = False  # Where the host does not see it.
    _claim: object = None  # Of the FusedOptimizer that updates it.

    def __init__(
        self,
        model: nn.Cell,
        beta: float = 0.9999,
        update_after_step: int | None = 100,
        update_every: int = 10,
        inv_gamma: float = 1.0,
        power: float = 2 / 3,
        min_value: float = 0.0,
        ignore_names: Iterable[str] | None = None,
        *,
        warmup: str | None = "power",
        buffers: str = "average",
        prefix: str = "ema",
    ) -> None:
        super().__init__(auto_prefix=False)
        if not isinstance(model, nn.Cell):
            raise TypeError(f"model must be a Cell, not {type(model).__name__}")
        if not isinstance(prefix, str) or not prefix.strip():
            raise ValueError(f"prefix must be a name, not {prefix!r}")
        check.require_one_of("buffers", buffers, ("average", "copy", "ignore"))
        require_whole_weights("EMA")
        self._prefix = prefix
        self._schedule = Schedule(
            update_after_step, update_every, inv_gamma, power, min_value, warmup
        )
        self._step = state(f"{prefix}_step", np.int32(0))
        self._rate = state(f"{prefix}_rate", np.float32(1 - check.number("beta", beta, 0, 1)))
        self._shadows = Shadows(model, prefix, ignore_names, buffers)
        self._saved_shadows = ParameterTuple(self._shadows.of.values())
        # After the shadows, so that it is loaded after them.
        self._schedule_phase = state(f"{prefix}_phase", np.int32(self._schedule.phase_at(0)))
        self._swap: Swap | None = None  # While the average is in the model.
        self._has_lost_weights = False
        self._built_with = {"beta": self.beta}  # For a schedule that resumes.
        # For users to read. The package never does, because a subclass may have its own.
        hold(
            self,
            step=self._step,
            ema_params=self._shadows.in_order_of_parameters(),
            online_model=model,
            update_every=update_every,
            update_after_step=update_after_step,
        )
        self._watch_loading()

    def _watch_loading(self) -> None:
        self._step.on_load = weakref.WeakMethod(self._loaded_step)
        self._schedule_phase.on_load = weakref.WeakMethod(self._loaded_phase)

    def __setstate__(self, pickled: Any) -> None:
        super().__setstate__(pickled)
        self._watch_loading()

    def _loaded_step(self, step: int) -> int:
        return self._schedule.stored_step(step % 2**32 if step < 0 else step)  # It once wrapped.

    def _loaded_phase(self, phase: int) -> int:
        self._has_lost_weights = phase >= SWAPPED and self._swap is None and self._is_in_model()
        if phase >= SWAPPED:
            warnings.warn(_SAVED_WHILE_SWAPPED, stacklevel=2)
        return phase % SWAPPED + SWAPPED * (self._swap is not None)

    def _is_in_model(self) -> bool:
        return all(are_equal(t.live, shadow) for t, shadow in self._shadows.of.items())

    def cells_and_names(self, cells: set[nn.Cell] | None = None, name_prefix: str = "") -> Any:
        """As any Cell's. Saving walks a Cell so, and only here can an EMA see the others in it."""
        others = [cell for cell in cells or () if isinstance(cell, EMA) and cell is not self]
        if any(other._prefix == self._prefix for other in others):
            warn_of_shared_prefix(self)
        return super().cells_and_names(cells, name_prefix)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("update_every", "update_after_step") and value != vars(self).get(name, value):
            warnings.warn(f"setting {name} has no effect: pass it to the constructor", stacklevel=2)
        super().__setattr__(name, value)

    @property
    def beta(self) -> float:
        """The final decay. Compiled code follows a new value."""
        return 1 - as_typed(recall(self._rate))

    @beta.setter
    def beta(self, value: float | Tensor) -> None:
        write(self._rate, 1 - check.share("beta", as_number(value)))

    def construct(self) -> Tensor:
        self.update()
        return self._step

    def update(self) -> None:
        """Counts a step, and acts if it is due."""
        _prepare_update(self)
        if is_eager():
            self._update_eagerly()
        else:
            self._update()

    def _update_eagerly(self) -> None:
        with uninterrupted():
            self._update()

    def _update(self) -> None:
        step, phase, acts, rate = self._advance(True)
        self._finish(self._pairs, step, phase, acts, rate)

    def _advance(self, is_taken: Any) -> tuple[Any, ...]:
        """As `Schedule.advance`. It writes nothing."""
        if is_eager() and not isinstance(is_taken, Tensor):
            step, phase, slowest = self._counters(from_host=not self._counts_on_device)
            return self._schedule.advance(step, phase, slowest, is_taken)
        _count_on_device(self)
        return self._schedule.advance(self._step, self._schedule_phase, self._rate, is_taken)

    def _finish(self, pairs: Pairs, step: Any, phase: Any, acts: Any, rate: Any) -> None:
        to_average, averaged_sources, to_copy, copied_sources = pairs
        may_act = isinstance(acts, Tensor) or acts != 0
        if may_act and len(to_average) > 0:
            average(to_average, averaged_sources, as_setting(rate))
        if may_act and len(to_copy) > 0:
            copy_into(to_copy, copied_sources, acts)
        store((self._step, self._schedule_phase), (step, phase))

    def _hand_over(self) -> object:
        """From now on only the holder of the result may update it."""
        hold(self, _claim=object())
        return self._claim

    def _require_unclaimed(self) -> None:
        if self._claim is not None:
            raise RuntimeError(_UPDATED_TWICE)

    def _require_stepped_by(self, claim: object) -> None:
        """Before each update, or its compilation. `claim` is None for `update()`."""
        if claim is None:
            self._require_unclaimed()
        elif claim is not self._claim:
            raise RuntimeError(_TAKEN_OVER)
        if is_eager():
            self._require_live("update")
        self._require_own_weights()

    def _counters(self, from_host: bool = False) -> tuple[int, int, float]:
        held = self._step, self._schedule_phase, self._rate
        step, phase, rate = (recall(p) if from_host else p.asnumpy() for p in held)
        return int(step), int(phase) % SWAPPED, as_typed(rate)

    def _set_counters(self, step: int, phase: int) -> None:
        marked = phase + SWAPPED * (self._swap is not None)
        write_all((self._step, self._schedule_phase), (self._schedule.stored_step(step), marked))

    def get_current_decay(self) -> float:
        """The decay that the warm-up gives at the current step."""
        return 1 - float(self._schedule.rate(*self._counters()))

    def copy_params_from_model_to_ema(self) -> None:
        self._require_live("copy_params_from_model_to_ema")
        self._shadows.copy_from_model()
        self._has_lost_weights = False

    def _require_live(self, action: str) -> None:
        if self._swap is not None:
            raise RuntimeError(f"{action}() needs the live weights: call desynchronize() first")

    def _require_own_weights(self) -> None:
        if self._has_lost_weights:
            raise RuntimeError(
                f"{_SAVED_WHILE_SWAPPED}, or call copy_params_from_model_to_ema() to train on "
                "from the average"
            )

    def synchronize(self) -> None:
        """Sets the live weights aside, and puts the average in. A second call does nothing."""
        if self._swap is not None:
            return
        self._shadows.follow_model()
        tensors, shadows = list(self._shadows.of), list(self._shadows.of.values())
        step, phase, _ = self._counters()
        try:
            with uninterrupted():
                self._swap = Swap(tensors)
                self._set_counters(step, phase)
                overwrite(tensors, shadows)
        except BaseException:
            self.desynchronize()
            raise

    def desynchronize(self) -> None:
        """Puts the live weights back, if they are aside."""
        with uninterrupted():
            if self._swap is not None:
                self._swap.undo()
                write(self._schedule_phase, self._counters()[1])
                self._swap = None

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """The model holds the average inside the `with` block."""
        was_live = self._swap is None
        try:
            self.synchronize()
            yield
        finally:
            if was_live:
                self.desynchronize()

    def averaged_state(self) -> dict[str, Parameter]:
        """A copy of the averaged model's state, under its own names. Shadows keep their dtype."""
        return self._shadows.averaged_state()

    def load_averaged_state(
        self, state: Mapping[str, Any], step: int | Tensor | None = None
    ) -> None:
        """Takes shadows named `<prefix>.<name>`, `ema.<name>`, `ema..<name>` or as in the model.

        Without a `step` they count as past the copying and the warm-up.
        """
        self._require_live("load_averaged_state")
        count = self._counters()[0] if step is None else check.count("step", as_number(step), 0)
        self._shadows.load(state)
        self._set_counters(count, STEADY if step is None else self._schedule.phase_at(count))
        self._has_lost_weights = False

    def _is_untouched(self) -> bool:
        """Whether it has neither stepped nor been loaded."""
        return self._counters()[:2] == (0, self._schedule.phase_at(0))


@staged
def _prepare_update(ema: EMA) -> bool:
    """Leaves the model's present tensors where the compiler reads them."""
    if not is_eager():
        require_whole_weights("EMA")
    ema._require_stepped_by(None)
    with compiling(False):
        hold(ema, _pairs=ema._shadows.pairs())
    return True


@staged
def _count_on_device(ema: EMA) -> bool:
    hold(ema, _counts_on_device=True)
    return True


def warn_of_shared_prefix(ema: EMA) -> None:
    warnings.warn(
        f"two EMAs have the prefix {ema._prefix!r}, so a checkpoint keeps only one of them. "
        "Give each a prefix of its own",
        stacklevel=2,
    )
