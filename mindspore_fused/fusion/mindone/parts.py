"""Whether a fused Cell may compute a child itself. Users and amp may have changed that child."""

from __future__ import annotations

from typing import Any

from mindspore import mint, nn

from mindspore_fused._runtime import can_bypass, staged
from mindspore_fused.fusion import _grafts
from mindspore_fused.fusion._change import Fused, class_name, original_class
from mindspore_fused.nn._dense import is_product_and_bias

ACTIVATIONS = "mindone.transformers.activations"

_BY_CLASS = {
    f"{ACTIVATIONS}.SiLUActivation": "silu",
    f"{ACTIVATIONS}.NewGELUActivation": "gelu_tanh",
    class_name(mint.nn.SiLU): "silu",
    class_name(mint.nn.ReLU): "relu",
}
_HOLDING_A_FUNCTION = (f"{ACTIVATIONS}.GELUActivation", f"{ACTIVATIONS}.GELUTanh")


def _is_plain(cell: nn.Cell, part: Any) -> bool:
    is_replaced = isinstance(part, _grafts.Replaced)
    return isinstance(part, nn.Cell) and can_bypass(part, cell) and not is_replaced


@staged
def activation_of(cell: nn.Cell, name: str) -> str | None:
    """What our ops call the activation that this child computes."""
    part = getattr(cell, name)
    if not _is_plain(cell, part):
        return None
    kind = class_name(original_class(part))
    if kind in _HOLDING_A_FUNCTION:
        return {_grafts.gelu: "gelu", _grafts.tanh_gelu: "gelu_tanh"}.get(part.act)
    return _BY_CLASS.get(kind)


@staged
def is_plain_dense(cell: nn.Cell, name: str) -> bool:
    part = getattr(cell, name)
    return _is_plain(cell, part) and original_class(part) is nn.Dense and is_product_and_bias(part)


def is_fused_as(cell: nn.Cell, name: str, fused: type[Fused]) -> bool:
    part = getattr(cell, name)
    return isinstance(part, fused) and _is_plain(cell, part)
