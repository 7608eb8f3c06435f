"""Tells whether a train step moved the model. It may skip an overflow, or only add up gradients."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

from mindspore import Parameter, nn

_COUNTERS = ("global_step", "state_step")  # Of mindspore.nn's optimizers, and of the newer ones.
_WITNESSES = 16


class StepWatcher:
    """Watches the optimizers in `network` that train some of `weights`.

    MindSpore's own count their steps. Others may not count, or count calls, so there a sample of
    the weights tells.
    """

    def __init__(self, network: nn.Cell, weights: Sequence[Parameter]) -> None:
        own = set(map(id, weights))
        optimizers = {
            cell: trained
            for _, cell in network.cells_and_names()
            if isinstance(held := getattr(cell, "parameters", None), (tuple, list))
            and (trained := [weight for weight in held if id(weight) in own])
        }
        counters = {optimizer: _counter(optimizer) for optimizer in optimizers}
        self._counters = [c for c in counters.values() if c is not None]
        self._trusted = [c for o, c in counters.items() if c is not None and _is_stock(o)]
        self._witnesses = [w for trained in optimizers.values() for w in _sample(trained)]
        self.can_count = len(self._trusted) == len(optimizers) > 0
        skips = any(getattr(optimizer, "skip_nonfinite", False) for optimizer in optimizers)
        self._never_skips = self.can_count and type(network) is nn.TrainOneStepCell and not skips
        self._before: tuple[list[int], int | None] | None = None

    def steps_taken(self) -> int:
        return max(_counts(self._counters), default=0)

    def end_run(self) -> None:
        for counter in self._counters:
            counter._count_after_run = self.steps_taken()

    def follows_a_run(self) -> bool:
        """Whether the optimizer is as a run in this process left it, and so was not loaded."""
        ended_at = [getattr(counter, "_count_after_run", None) for counter in self._counters]
        return self.steps_taken() in ended_at

    def begin_step(self) -> None:
        if self._never_skips:  # Which spares each step two waits for the device.
            return
        counts = _counts(self._trusted)
        # A count of 0 proves nothing yet: the train cell may hold an optimizer and never call it.
        self._before = counts, None if self.can_count and all(counts) else self._checksum()

    def was_skipped(self) -> bool:
        before, self._before = self._before, None
        if before is None or not self._witnesses:
            return False
        counts, checksum = before
        return counts == _counts(self._trusted) and (
            checksum is None or checksum == self._checksum()
        )

    def _checksum(self) -> int:
        return zlib.crc32(b"".join(weight.asnumpy().tobytes() for weight in self._witnesses))


def _counts(counters: Sequence[Parameter]) -> list[int]:
    return [int(counter.asnumpy().max()) for counter in counters]


def _counter(optimizer: nn.Cell) -> Parameter | None:
    held = (getattr(optimizer, name, None) for name in _COUNTERS)
    return next((counter for counter in held if isinstance(counter, Parameter)), None)


def _is_stock(optimizer: nn.Cell) -> bool:
    return type(optimizer).__module__.split(".")[0] in ("mindspore", "mindspore_fused")


def _sample(weights: Sequence[Parameter]) -> list[Parameter]:
    """The smallest of each stretch of the model, and the last, which is the last to be frozen."""
    stretch = -(-len(weights) // _WITNESSES)
    stretches = [weights[i : i + stretch] for i in range(0, len(weights), stretch)]
    return [*[min(part, key=lambda weight: weight.size) for part in stretches], weights[-1]]
