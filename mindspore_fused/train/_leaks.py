"""Finds a network that keeps something of its input, which no noise on the gradient covers."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

from mindspore import Parameter, nn

# The bases, in mindspore.nn and mint.nn, of the layers that keep statistics of their input.
_KEEP_STATISTICS = {"_BatchNorm", "_InstanceNorm"}


def require_no_statistics(network: nn.Cell) -> None:
    for name, cell in network.cells_and_names():
        if _KEEP_STATISTICS.isdisjoint(kind.__name__ for kind in type(cell).__mro__):
            continue
        chosen = getattr(cell, "use_batch_statistics", None)
        if cell.training if chosen is None else chosen:
            raise ValueError(
                f"{name} is a {type(cell).__name__} in training, whose running statistics leak the "
                "data without noise. Use GroupNorm or LayerNorm, or freeze the statistics with "
                "use_batch_statistics=False"
            )


def untrained_checksums(network: nn.Cell, trained: Sequence[Parameter]) -> dict[str, int]:
    """By name, for each of the network's Parameters that only its own code could change."""
    known = set(map(id, trained))
    untrained = [(name, p) for name, p in network.parameters_and_names() if id(p) not in known]
    return {name: zlib.crc32(p.asnumpy().tobytes()) for name, p in untrained}
