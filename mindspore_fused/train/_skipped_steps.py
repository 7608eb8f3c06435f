"""Tells whether a train step moved the model. It may skip an overflow, or only add up gradients."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any

from mindspore import Parameter, nn

_COUNTERS = ("global_step", "state_step")  # Of mindspore.nn's optimizers, and of the newer ones.


class StepWatcher:
    """Reads the step counts of the optimizers in `network` that train some of `weights`."""

    def __init__(self, network: nn.Cell, weights: Sequence[Parameter]) -> None:
        self._weights, own = weights, set(map(id, weights))
        self._scales_loss = isinstance(network, nn.TrainOneStepWithLossScaleCell)
        optimizers = [
            cell
            for _, cell in network.cells_and_names()
            if isinstance(trained := getattr(cell, "parameters", None), (tuple, list))
            and not own.isdisjoint(map(id, trained))
        ]
        counters = [_counter(optimizer) for optimizer in optimizers]
        self._counters: list[Any] = [] if any(c is None for c in counters) else counters
        self._before: tuple[list[int], int | None] | None = None

    @property
    def can_count(self) -> bool:
        return bool(self._counters)

    def steps_taken(self) -> int:
        return max(self._counts(), default=0)

    def _counts(self) -> list[int]:
        return [int(counter.asnumpy().max()) for counter in self._counters]

    def _checksum(self) -> int:
        checksum = 0
        for weight in self._weights:
            checksum = zlib.crc32(weight.asnumpy().tobytes(), checksum)
        return checksum

    def begin(self) -> None:
        # An optimizer of the user's own may never count. Until all have, the weights say too.
        counts = self._counts()
        self._before = counts, None if all(counts) else self._checksum()

    def was_skipped(self, outputs: Any) -> bool:
        before, self._before = self._before, None
        if not (self._counters and before):
            has_flag = self._scales_loss and isinstance(outputs, (tuple, list))
            return has_flag and bool(outputs[1])
        counts, checksum = before
        if self._counts() != counts:
            if not all(self._counts()):  # Optimizers that take turns, or one that does not count.
                self._counters = []
            return False
        if checksum is not None and checksum != self._checksum():
            self._counters = []
            return False
        return True


def _counter(optimizer: nn.Cell) -> Parameter | None:
    held = (getattr(optimizer, name, None) for name in _COUNTERS)
    return next((counter for counter in held if isinstance(counter, Parameter)), None)
