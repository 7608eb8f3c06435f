"""What a Cell that was read through the compiler computes, and for which calls that is known.

All are tuples of plain values, which a graph takes as constants and pickle can store. A path leads
from the Cell to a weight or a child, and an empty tuple means that there is none.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Union

Path = tuple[Union[str, int], ...]


class Gelu(NamedTuple):
    operands: tuple[str, ...]
    approximate: str


class LayerNorm(NamedTuple):
    operands: tuple[str, ...]
    weight: Path
    bias: Path
    eps: float


class RmsNorm(NamedTuple):
    operands: tuple[str, ...]
    weight: Path
    eps: float


class CrossEntropy(NamedTuple):
    operands: tuple[str, ...]  # The logits, and the labels or their probabilities.
    one_hot: tuple[float, ...]  # What a label gives its own class and each other. Or empty.
    reduction: str


class Projection(NamedTuple):
    weight: Path
    shape: tuple[int, int]  # The weight's, as a matrix.
    is_out_by_in: bool
    bias: Path
    product_dtype: str
    sum_dtype: str


class Mask(NamedTuple):
    """The scores get `(mask * factor + offset) * outer_factor`."""

    axes: tuple[int, ...]  # Where its axes go among the scores' four. Empty if it broadcasts as is.
    factor: float
    offset: float
    outer_factor: float
    dtype: str

    def axes_at(self, rank: int) -> Sequence[int]:
        return self.axes or range(4 - rank, 4)


class Attention(NamedTuple):
    operands: tuple[str, ...]  # The parameters that give the query, key and value, and the mask.
    projections: tuple[Projection, ...]  # A fourth is the output's.
    heads: int
    layout: str
    scale: float
    dtype: str
    mask: Mask | tuple[()]
    drops_weights: bool = False
    output_dropout: Path = ()

    def scores(self, call: dict[str, Any]) -> dict[str, int]:
        """The sizes of the batch, the heads, the queries and the keys."""
        query, key = (call[name].shape for name in self.operands[:2])
        batch, along = map(self.layout.index, "BS")
        return {"B": query[batch], "H": self.heads, "Q": query[along], "K": key[along]}


RowPlan = Union[Gelu, LayerNorm, RmsNorm]
Plan = Union[RowPlan, CrossEntropy, Attention]


def weights_of(plan: RowPlan) -> set[Path]:
    return {getattr(plan, name, ()) for name in ("weight", "bias")} - {()}


class Cover(NamedTuple):
    """A kind of call for which a plan was confirmed."""

    call: dict[str, Any]
    plan: Plan
    eager_dtype: str  # The result's. Under `to_float` a graph casts in other places.
    compiled_dtype: str
    training: bool | None = None  # None if the Cell never asks.
