"""An exponential moving average of a model's weights."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, ParameterTuple, Tensor, nn, ops

from mindspore_fused._runtime import is_eager
from mindspore_fused.nn._ema_schedule import STEADY, Schedule
from mindspore_fused.nn._model_tensors import ModelTensor, model_tensors, overwrite
from mindspore_fused.nn._state import (
    FullPrecision,
    as_typed,
    hold,
    require_whole_weights,
    state,
    write,
)
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._copy import copy_into
from mindspore_fused.ops._ema import average
from mindspore_fused.ops._precision import cast


class EMA(FullPrecision, nn.Cell):
    """Keeps float32 shadows of a model's tensors. Call `update()` after each optimizer step.

    It acts on every `update_every`th call. Through `update_after_step`, and once more, it copies
    the model. Then it averages, with a decay that `warmup` raises to `beta`. `buffers` says whether
    to "average", "copy" or "ignore" what is not trained. Tensors in `ignore_names` stay live.
    """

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
        self._schedule_phase = state(f"{prefix}_phase", np.int32(self._schedule.phase_at(0)))

        self._tensors = model_tensors(model)
        self._tracked = _tracked(self._tensors, ignore_names, buffers)
        self._shadows = ParameterTuple(
            [state(f"{prefix}.{t.name}", _widened(t.live)) for t in self._tracked]
        )
        self._averaged_count = sum(t.is_trained or buffers == "average" for t in self._tracked)
        self._put_aside: list[Tensor] | None = None  # The live values, while the average is in.
        hold(
            self,
            # What a graph reads. It cannot see `_put_aside`, nor follow a replaced buffer.
            _sources=tuple(t.live for t in self._tracked),
            _is_live=state(f"{prefix}_is_live", np.int32(1)),
        )

    @property
    def beta(self) -> float:
        """The final decay. Compiled code follows a new value."""
        return 1 - as_typed(self._rate.asnumpy())

    @beta.setter
    def beta(self, value: float) -> None:
        write(self._rate, 1 - check.number("beta", value, 0, 1))

    def construct(self) -> Tensor:
        self.update()
        return self._step

    def update(self) -> None:
        """Counts a step, and acts if it is due."""
        if is_eager():
            self._update_eagerly()
        else:
            require_whole_weights("EMA")
            step, phase, acts, rate = self._schedule.advance(
                self._step, self._schedule_phase, self._rate, self._is_live
            )
            self._follow(self._sources, acts, rate)
            ops.assign(self._step, step)
            ops.assign(self._schedule_phase, phase)

    def _update_eagerly(self) -> None:
        self._require_live("update")
        step, phase, acts, rate = self._schedule.advance(*self._counters(), 1)
        if acts:
            self._follow([t.live for t in self._tracked], acts, float(rate))
        self._set_counters(step, phase)

    def _follow(self, sources: Any, acts: Any, rate: Any) -> None:
        split = self._averaged_count
        if split > 0:
            average(self._shadows[:split], sources[:split], rate)
        if split < len(sources):
            copy_into(self._shadows[split:], sources[split:], acts)

    def _counters(self) -> tuple[int, int, float]:
        step, phase, rate = (p.asnumpy() for p in (self._step, self._schedule_phase, self._rate))
        return int(step), int(phase), as_typed(rate)

    def _set_counters(self, step: int, phase: int) -> None:
        values = (Tensor(np.int32(step)), Tensor(np.int32(phase)))
        copy_into((self._step, self._schedule_phase), values)

    def get_current_decay(self) -> float:
        """The decay that the warm-up gives at the current step."""
        return 1 - float(self._schedule.rate(*self._counters()))

    def copy_params_from_model_to_ema(self) -> None:
        self._require_live("copy_params_from_model_to_ema")
        copy_into(self._shadows, [t.live for t in self._tracked])

    def _require_live(self, action: str) -> None:
        if self._put_aside is not None:
            raise RuntimeError(f"{action}() needs the live weights: call desynchronize() first")

    def synchronize(self) -> None:
        """Sets the live weights aside, and puts the average in. A second call does nothing."""
        if self._put_aside is not None:
            return
        self._put_aside = [_snapshot(t.live) for t in self._tracked]
        try:
            write(self._is_live, 0)
            overwrite(self._tracked, self._shadows)
        except BaseException:
            self.desynchronize()
            raise

    def desynchronize(self) -> None:
        """Puts the live weights back, if they are aside."""
        if self._put_aside is not None:
            overwrite(self._tracked, self._put_aside)
            write(self._is_live, 1)
            self._put_aside = None

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """The model holds the average inside the `with` block."""
        was_live = self._put_aside is None
        try:
            self.synchronize()
            yield
        finally:
            if was_live:
                self.desynchronize()

    def averaged_state(self) -> dict[str, Parameter]:
        """A copy of the averaged model's state, under its own names. Shadows stay float32."""
        shadows = dict(zip(self._tracked, self._shadows))
        return {
            t.name: Parameter(_snapshot(shadows.get(t, t.live)), t.name, t.is_trained)
            for t in self._tensors
        }

    def load_averaged_state(self, state: Mapping[str, Any], step: int | None = None) -> None:
        """Takes shadows named as in the model, or `<prefix>.<name>` or `ema.<name>`, which win.

        Without a `step` they count as past the copying and the warm-up.
        """
        self._require_live("load_averaged_state")
        counters = (self._counters()[0], STEADY)
        if step is not None:
            counters = (step, self._schedule.phase_at(step))
        names = [t.name for t in self._tracked]
        # One prefix for all, so that a missing shadow never passes as the live weight beside it.
        prefixes = (f"{self._prefix}.", "ema.")
        prefix = next((p for p in prefixes if any(p + name in state for name in names)), "")
        values = [state.get(prefix + name) for name in names]
        faults = [_fault(prefix + name, *pair) for name, *pair in zip(names, values, self._shadows)]
        if any(faults):
            raise ValueError(f"state cannot be loaded: {'; '.join(filter(None, faults))}")
        loaded = [cast(Tensor(value), shadow.dtype) for value, shadow in zip(values, self._shadows)]
        copy_into(self._shadows, loaded)
        self._set_counters(*counters)


def _tracked(
    tensors: list[ModelTensor], ignore_names: Iterable[str] | None, buffers: str
) -> list[ModelTensor]:
    """Those that get a shadow, trained ones first."""
    ignored = {ignore_names} if isinstance(ignore_names, str) else set(ignore_names or ())
    if unknown := ignored - {t.name for t in tensors}:
        raise ValueError(f"ignore_names holds names that the model lacks: {sorted(unknown)}")
    kept = [t for t in tensors if t.name not in ignored and (t.is_trained or buffers != "ignore")]
    if not kept:
        raise ValueError("model has no tensor to average")
    return sorted(kept, key=lambda t: not t.is_trained)


def _widened(tensor: Tensor) -> np.ndarray:
    values: np.ndarray = tensor.asnumpy()
    return values if tensor.dtype in check.INTEGERS else values.astype(np.float32)


def _snapshot(tensor: Tensor) -> Tensor:
    """A copy in the host's memory."""
    return Tensor(tensor.asnumpy().copy())


def _fault(key: str, value: Any, shadow: Parameter) -> str | None:
    if value is None:
        return f"{key} is missing"
    if not isinstance(value, (ms.Tensor, np.ndarray)):
        return f"{key} is a {type(value).__name__}, not a Tensor"
    if tuple(value.shape) != shadow.shape:
        return f"{key} has shape {tuple(value.shape)}, not {shadow.shape}"
    return None
