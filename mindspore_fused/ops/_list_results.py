"""What a graph needs of an op that returns a list."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

from mindspore import Tensor

from mindspore_fused._runtime import Choice, is_eager, staged

MOST_OUTPUTS = 256  # Compile time grows with the square of one op's outputs.


@staged
def is_cut(length: int) -> bool:
    return length > MOST_OUTPUTS and not is_eager()


def in_groups(
    function: Callable[[int, int], Sequence[Tensor]], first: int, stop: int
) -> tuple[Tensor, ...]:
    """Joins the results of `function(first, stop)` for parts of that range."""
    if not is_cut(stop - first):
        return tuple(function(first, stop))
    # By halves, because joining two tuples takes time for each item too.
    middle = first + _middle(stop - first)
    return in_groups(function, first, middle) + in_groups(function, middle, stop)


@staged
def _middle(length: int) -> int:
    groups = -(-length // MOST_OUTPUTS)
    return groups // 2 * MOST_OUTPUTS


@staged
def has_0d_in_graph(op: Choice, tensors: Any) -> bool:
    """With a 0-d output, a kernel cannot be in a graph that returns a dict. See AotBackend."""
    return op is not None and not is_eager() and any(not tensor.shape for tensor in tensors)


def with_an_axis(x: Tensor) -> Tensor:
    return x.reshape(1) if x.shape == () else x


def shaped_like(y: Tensor, x: Tensor) -> Tensor:
    return y.reshape(()) if x.shape == () else y
