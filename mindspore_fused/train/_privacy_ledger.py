"""The record of a private run's steps, and the privacy that they have spent."""

from __future__ import annotations

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from mindspore import Tensor, nn, ops

from mindspore_fused.nn._state import FullPrecision, hold, state, write

# Multipliers from 1/16 to 4096 get bins that are 1.1% wide. The two end bins are open.
_BINS, _BINS_PER_OCTAVE, _LOWEST_OCTAVE = 1024, 64, -4


class Ledger(FullPrecision, nn.Cell):
    """A histogram of each step's noise multiplier, for a sensitivity of 1.

    It has a fixed size, so that a graph can write it and a checkpoint hold it. A count of steps
    would not do: a resumed run may have other settings. A bin's steps are all charged at the least
    multiplier among them, which is exact for a constant one, and never understates the cost.
    """

    def __init__(self) -> None:
        super().__init__(auto_prefix=False)
        self.steps = state("privacy.steps", np.zeros(_BINS, np.int32))
        self.multipliers = state("privacy.multipliers", np.full(_BINS, np.inf, np.float32))
        self.batch_sizes = state("privacy.batch_sizes", np.array([np.inf, 0], np.float32))
        edges = 2 ** (_LOWEST_OCTAVE + np.arange(1, _BINS, dtype=np.float32) / _BINS_PER_OCTAVE)
        hold(self, _floors=Tensor(np.insert(edges, 0, 0)))
        hold(self, _ceilings=Tensor(np.insert(edges, _BINS - 1, np.inf)))
        hold(self, _is_least=Tensor([True, False]))

    def record(self, multiplier: Tensor, batch_size: int) -> None:
        is_its_bin = ops.logical_and(self._floors <= multiplier, multiplier < self._ceilings)
        least = ops.minimum(self.multipliers, multiplier)
        ops.assign(self.multipliers, ops.select(is_its_bin, least, self.multipliers))
        ops.assign(self.steps, self.steps + is_its_bin.astype(self.steps.dtype))
        sizes, size = self.batch_sizes, float(batch_size)
        ends = ops.select(self._is_least, ops.minimum(sizes, size), ops.maximum(sizes, size))
        ops.assign(sizes, ends)

    def void(self) -> None:
        """Charges the run as one without noise, in its checkpoints too."""
        write(self.multipliers, 0)

    def epsilon(self, delta: float, sample_rate: float) -> float:
        try:
            import dp_accounting as dp
        except ImportError as error:
            raise ImportError(
                'epsilon needs dp-accounting: pip install "mindspore-fused[privacy]"'
            ) from error
        least, most = self.batch_sizes.asnumpy()
        if least < most:
            warnings.warn(
                f"The batches had from {least:.0f} to {most:.0f} rows. If that depended on the "
                "examples that were drawn, epsilon does not hold: pad each batch to one size",
                stacklevel=3,
            )
        steps, multipliers = self.steps.asnumpy(), self.multipliers.asnumpy()
        if (multipliers == 0).any():
            return math.inf
        accountant = dp.rdp.RdpAccountant()
        with _quiet_about_dropped_orders():
            for i in np.flatnonzero(steps):
                gaussian = dp.GaussianDpEvent(float(multipliers[i]))
                accountant.compose(dp.PoissonSampledDpEvent(sample_rate, gaussian), int(steps[i]))
        return float(accountant.get_epsilon(delta))


@contextmanager
def _quiet_about_dropped_orders() -> Iterator[None]:
    """The accountant logs each Renyi order that it gives up on. That can only raise epsilon."""

    def is_kept(record: logging.LogRecord) -> bool:
        return "Excluding this order" not in record.getMessage()

    logger = logging.getLogger("absl")
    logger.addFilter(is_kept)
    try:
        yield
    finally:
        logger.removeFilter(is_kept)
