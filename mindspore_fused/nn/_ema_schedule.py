"""When an EMA acts and how fast, written once for Python numbers and for Tensors in a graph.

All is in terms of the rate, `1 - decay`, which float32 holds far better than a decay near 1.
"""

from __future__ import annotations

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import ops

from mindspore_fused._runtime import is_eager
from mindspore_fused.ops import _checks as check

# The phases. Checkpoints store these numbers.
COPYING, WARMING_UP, STEADY = 0, 1, 2
SWAPPED = 3  # Added to the phase while the model holds the average.

LAST_STEP = 2**31 - 1  # From there the count goes round one period of `update_every`.


def _where(condition: Any, a: Any, b: Any) -> Any:
    return (a if condition else b) if is_eager() else ops.select(condition, a, b)


def _real(count: Any) -> Any:
    return float(count) if is_eager() else count.astype(ms.float32)


def _exp(x: Any) -> Any:
    return np.exp(x) if is_eager() else ops.exp(x)


def _at_least(x: Any, floor: Any) -> Any:
    return max(x, floor) if is_eager() else ops.maximum(x, floor)


@ms.jit_class
class Schedule:
    def __init__(
        self,
        update_after_step: int | None,
        update_every: int,
        inv_gamma: float,
        power: float,
        min_value: float,
        warmup: str | None,
    ) -> None:
        check.require_one_of("warmup", warmup, ("power", "exponential", "tensorflow", None))
        self.warmup = warmup
        self.every = min(check.count("update_every", update_every, 1), LAST_STEP)
        self.copies = update_after_step is not None
        self.after = check.count("update_after_step", update_after_step, 0) if self.copies else -1
        self.inv_gamma = check.number("inv_gamma", inv_gamma)
        if self.inv_gamma == 0:
            raise ValueError("inv_gamma must be above 0")
        self.exponent = -check.number("power", power)
        self.fastest = 1 - check.number("min_value", min_value, 0, 1)

    def phase_at(self, step: Any) -> int:
        """The phase of an unbroken run after `step` updates."""
        last_action = check.count("step", step, 0) // self.every * self.every
        return WARMING_UP if last_action > self.after else COPYING

    def stored_step(self, step: int) -> int:
        """The count after `step` updates."""
        return step if step <= LAST_STEP else LAST_STEP - (LAST_STEP - step) % self.every

    def rate(self, step: Any, phase: Any, slowest: Any) -> Any:
        """The rate of averaging at `step`. `slowest` is `1 - beta`."""
        if self.warmup is None:
            return slowest
        t = _at_least(_real(step - (self.after + 1)), 0.0)
        if self.warmup == "power":
            rate = (1 + t / self.inv_gamma) ** self.exponent
            rate = _at_least(-_at_least(-rate, -self.fastest), slowest)
            rate = _where(t == 0, t + 1, rate)
        elif self.warmup == "exponential":
            rate = slowest + (1 - slowest) * _exp(t / -2000)
        else:
            rate = _at_least(9 / (10 + t), slowest)
        return _where(phase == STEADY, slowest, rate)

    def advance(self, step: Any, phase: Any, slowest: Any) -> tuple[Any, ...]:
        """One update's new step and phase, whether it acts (1 or 0), and its rate."""
        is_live = 1 - phase // SWAPPED
        step = _where(step == LAST_STEP, step - is_live * self.every, step) + is_live
        acts = _where(step % self.every == 0, is_live, is_live * 0)
        is_copying = phase == COPYING
        rate = _where(is_copying, slowest * 0 + 1, self.rate(step, phase, slowest))
        ends_copying = _where(step > self.after, acts, acts * 0)
        phase = _where(is_copying, phase + ends_copying, phase)
        return step, phase, _real(acts), _real(acts) * rate
