"""Moves a model's matrix products to the CPU kernels, and sets their precision."""

from __future__ import annotations

from typing import Any

from mindspore import mint, nn

from mindspore_fused import nn as fused_nn
from mindspore_fused._runtime import has_own_construct, is_on_cpu, why_no_kernels
from mindspore_fused.fusion import _grafts
from mindspore_fused.fusion._change import Change, Fused, Outcome, Skip, graft, original_class
from mindspore_fused.fusion._known_attention import KnownAttention
from mindspore_fused.fusion._planned import Planned
from mindspore_fused.fusion.mindone.interface import ThroughInterface
from mindspore_fused.nn._dense import NARROW, has_stock_ops

_LAYERS = (nn.Dense, mint.nn.Linear)


def is_dense_layer(cell: nn.Cell) -> bool:
    return original_class(cell) in _LAYERS


def change_for_layer(cell: nn.Cell) -> Outcome | None:
    """A GPU's or an NPU's own product is not to be beaten, so there is nothing to report."""
    is_ours = isinstance(cell, (Fused, fused_nn.Dense))
    if is_ours or not isinstance(cell, _LAYERS) or not is_on_cpu():
        return None
    if type(cell) not in _LAYERS:
        return Skip(
            f"a subclass of {'Dense' if isinstance(cell, nn.Dense) else 'Linear'} may compute "
            "something else. By hand: call msf.ops.dense in its construct, or subclass "
            "msf.nn.Dense if it leaves the product to its base class"
        )
    if has_own_construct(cell):
        return Skip("it has a construct of its own")
    if type(cell) is nn.Dense and not has_stock_ops(cell):
        return Skip("its matmul or bias_add was replaced")
    if cause := why_no_kernels():
        return Skip(f"it would be no faster, since {cause}")
    is_dense = type(cell) is nn.Dense
    return Change("Dense", fused_nn.Dense if is_dense else graft(_grafts.MintLinear, cell))


def has_products(cell: Any) -> bool:
    """Whether it runs products of ours, whose precision can be set."""
    if isinstance(cell, Planned):
        return cell._fused_is_attention()
    kinds = (fused_nn.Dense, fused_nn.MultiheadAttention, _grafts.MintLinear, KnownAttention)
    return isinstance(cell, (*kinds, ThroughInterface))


def change_of_precision(cell: nn.Cell, is_narrow: bool) -> Change | None:
    is_needed = has_products(cell) and vars(cell).get(NARROW, False) != is_narrow
    return Change("", None, {NARROW: is_narrow}) if is_needed else None
