"""The `construct` that each foreign class gets. `self` has that class's attributes."""

from __future__ import annotations

from typing import Any

from mindspore import Tensor

from mindspore_fused import ops
from mindspore_fused._runtime import leaf_for_rewriting
from mindspore_fused.fusion._change import Fused
from mindspore_fused.nn._dense import is_float, project


@leaf_for_rewriting
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    return ops.gelu(input, approximate=approximate)


@leaf_for_rewriting
def tanh_gelu(input: Tensor, approximate: str = "tanh") -> Tensor:
    return ops.gelu(input, approximate=approximate)


class MintLayerNorm(Fused):
    def construct(self: Any, input: Tensor) -> Tensor:
        return ops.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class MintLinear(Fused):
    def construct(self: Any, x: Tensor) -> Tensor:
        if not is_float(x):
            return self._original_construct(x)
        return project(self, x, self.weight, self.bias)


class MintGELU(Fused):
    def construct(self: Any, input: Tensor) -> Tensor:
        return ops.gelu(input, approximate=self.approximate)


class StockGELU(Fused):
    _fused_is_gelu = True  # So a Dense around it may run it inside its own kernel.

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
