"""The `construct` that each foreign class gets. `self` has that class's attributes."""

from __future__ import annotations

from typing import Any

from mindspore import Tensor

from mindspore_fused import ops
from mindspore_fused._runtime import leaf_for_rewriting
from mindspore_fused.fusion._change import Fused


@leaf_for_rewriting
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    return ops.gelu(input, approximate=approximate)


@leaf_for_rewriting
def tanh_gelu(input: Tensor, approximate: str = "tanh") -> Tensor:
    return ops.gelu(input, approximate=approximate)


class MintLayerNorm(Fused):
    def construct(self: Any, input: Tensor) -> Tensor:
        return ops.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class MintGELU(Fused):
    def construct(self: Any, input: Tensor) -> Tensor:
        return ops.gelu(input, approximate=self.approximate)


class StockGELU(Fused):
    def construct(self: Any, x: Tensor) -> Tensor:
        return ops.gelu(x, approximate=self.approximate)


class Replaced(Fused):
    """Runs the Cell that a user's builder made. That is no child, which would add its names."""

    def construct(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._fused_replacement(*args, **kwargs)

    # set_train() and to_float() arrive here.
    def add_flags_recursive(self: Any, **flags: Any) -> Any:
        self._fused_replacement.add_flags_recursive(**flags)
        return super().add_flags_recursive(**flags)  # type: ignore[misc]
