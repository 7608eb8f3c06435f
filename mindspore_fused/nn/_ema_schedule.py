"""When an EMA acts and how fast, written once for Python numbers and for Tensors on a device.

All is in terms of the rate, `1 - decay`, which float32 holds far better than a decay near 1.
"""

from __future__ import annotations

from typing import Any

import mindspore as ms

from mindspore_fused.nn._scalars import add, at_least, exp, real, where
from mindspore_fused.ops import _checks as check

# The phases. Checkpoints store these numbers.
COPYING, WARMING_UP, STEADY = 0, 1, 2
SWAPPED = 3  # Added to the phase while the model holds the average.

LAST_STEP = 2**31 - 1  # From there the count goes round one period of `update_every`.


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
        t = at_least(real(add(step, -(self.after + 1))), 0.0)
        if self.warmup == "power":
            rate = add(t / self.inv_gamma, 1) ** self.exponent
            rate = at_least(-at_least(-rate, -self.fastest), slowest)
            rate = where(t == 0, 1.0, rate)
        elif self.warmup == "exponential":
            rate = add(slowest, (1 - slowest) * exp(t / -2000))
        else:
            rate = at_least(9 / add(t, 10), slowest)
        return where(phase == STEADY, slowest, rate)

    def advance(self, step: Any, phase: Any, slowest: Any, is_taken: Any) -> tuple[Any, ...]:
        """One update's new step and phase, whether it acts (1 or 0), and its rate."""
        never = step * 0
        is_live = where(is_taken, 1 - phase // SWAPPED, never)
        step = add(where(step == LAST_STEP, add(step, is_live * -self.every), step), is_live)
        acts = where(step % self.every == 0, is_live, never)
        is_copying = phase == COPYING
        rate = where(is_copying, 1.0, self.rate(step, phase, slowest))
        ends_copying = where(step > self.after, acts, never)
        phase = where(is_copying, add(phase, ends_copying), phase)
        return step, phase, real(acts), real(acts) * rate
