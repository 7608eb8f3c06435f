"""Cuts a compiled op that returns a long list into several.

MindSpore's compile time grows with the square of one op's outputs: 30 seconds for 3,000.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

from mindspore import Tensor

from mindspore_fused._runtime import is_eager, staged

MOST_OUTPUTS = 256


@staged
def is_cut(length: int) -> bool:
    return length > MOST_OUTPUTS and not is_eager()


def in_groups(
    function: Callable[..., Sequence[Tensor]], first: int, *lists: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """Joins `function(first, *parts)` for parts of the lists, each of which starts at `first`."""
    length = len(lists[0])
    if not is_cut(length):
        return tuple(function(first, *lists))
    # By halves, because slicing and joining tuples take time for each item too.
    middle = _middle(length)
    head: Any = in_groups(function, first, *[tensors[:middle] for tensors in lists])
    return head + in_groups(function, first + middle, *[tensors[middle:] for tensors in lists])


@staged
def _middle(length: int) -> int:
    groups = -(-length // MOST_OUTPUTS)
    return groups // 2 * MOST_OUTPUTS
