"""LayerNorm, RMSNorm and GELU as Cells."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn

from mindspore_fused import ops
from mindspore_fused._runtime import leaf_for_rewriting, shape_check, staged
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._numbers import as_number


# A subclass of the stock Cell, which is what amp keeps in float32.
@leaf_for_rewriting
class LayerNorm(nn.LayerNorm):
    """Normalises the axes from `begin_norm_axis` on, and scales those from `begin_params_axis`."""

    def __init__(
        self,
        normalized_shape: Sequence[int],
        begin_norm_axis: int = -1,
        begin_params_axis: int = -1,
        gamma_init: Any = "ones",
        beta_init: Any = "zeros",
        epsilon: float = 1e-7,
        dtype: Any = ms.float32,
    ) -> None:
        if isinstance(begin_norm_axis, float):  # As when `eps` is second, in mint and PyTorch.
            raise TypeError(
                f"begin_norm_axis must be an int, not {begin_norm_axis}. Pass epsilon by keyword"
            )
        super().__init__(
            normalized_shape,
            begin_norm_axis=begin_norm_axis,
            begin_params_axis=begin_params_axis,
            gamma_init=gamma_init,
            beta_init=beta_init,
            epsilon=as_number(epsilon),
            dtype=dtype,
        )

    def construct(self, input_x: Tensor) -> Tensor:
        settings = norm_settings(self)
        if not settings:
            return self.layer_norm(
                input_x, self.gamma.astype(input_x.dtype), self.beta.astype(input_x.dtype)
            )[0]
        norm_axis = _axis("begin_norm_axis", settings[0], input_x)
        params_axis = _axis("begin_params_axis", settings[1], input_x)
        _require_span(self.gamma.ndim, len(input_x.shape[params_axis:]))
        if norm_axis == params_axis:
            return ops.layer_norm(input_x, self.gamma.shape, self.gamma, self.beta, settings[2])
        shape = input_x.shape[norm_axis:]
        plain = ops.layer_norm(input_x.astype(_wide(input_x)), shape, None, None, settings[2])
        return (plain * self.gamma + self.beta).astype(input_x.dtype)


@staged
def norm_settings(cell: nn.LayerNorm) -> tuple[Any, ...]:
    """The two axes and epsilon, or nothing if the user has replaced the op that holds them.

    As in stock, the Cell's attributes of those names have no effect once it is built.
    """
    op = cell.layer_norm
    is_stock = type(op) is ms.ops.LayerNorm
    return (op.begin_norm_axis, op.begin_params_axis, op.epsilon) if is_stock else ()


@staged
def _axis(name: str, given: Any, x: Any) -> int:
    """Counted from the end, unless a graph does not know the rank."""
    axis, rank = operator.index(as_number(given)), len(x.shape)
    if x.shape == (-2,):
        return axis
    if not -rank <= axis < rank:
        raise ValueError(f"{name} is {axis}, but the input has {rank} dimensions")
    return axis % rank - rank


@shape_check
def _require_span(gamma_rank: int, scaled: int) -> bool:
    if gamma_rank != scaled:
        raise ValueError(f"begin_params_axis spans {scaled} axes, but gamma has {gamma_rank}")
    return True


def _wide(x: Tensor) -> Any:
    return ms.float64 if x.dtype == ms.float64 else ms.float32


@leaf_for_rewriting
class RMSNorm(nn.Cell):
    """`x / sqrt(mean(x * x) + eps) * weight`, over the last axes, of sizes `normalized_shape`."""

    def __init__(self, normalized_shape: int | Sequence[int], eps: float = 1e-6) -> None:
        super().__init__()
        is_several = isinstance(normalized_shape, (tuple, list))
        sizes: Any = normalized_shape if is_several else (normalized_shape,)
        if not sizes:
            raise ValueError("normalized_shape must name at least one axis")
        self.normalized_shape = tuple(check.count("normalized_shape", size, 1) for size in sizes)
        self.eps = check.number("eps", as_number(eps))
        self.weight = Parameter(Tensor(np.ones(self.normalized_shape, np.float32)), name="weight")

    def construct(self, x: Tensor) -> Tensor:
        check.require_shape("the last axes of x", x.shape[-self.weight.ndim :], self.weight.shape)
        return ops.rms_norm(x, self.weight, self.eps)[0]

    def extend_repr(self) -> str:
        return f"normalized_shape={self.normalized_shape}, eps={self.eps}"


@leaf_for_rewriting
class GELU(nn.Cell):
    """GELU. As in `mindspore.nn`, and unlike `ops.gelu`, the default is the tanh approximation."""

    def __init__(self, approximate: bool = True) -> None:
        super().__init__()
        if not isinstance(approximate, bool):
            raise TypeError(f"approximate must be a bool, not {type(approximate).__name__}")
        self.approximate = "tanh" if approximate else "none"

    def construct(self, x: Tensor) -> Tensor:
        return ops.gelu(x, approximate=self.approximate)
