"""A dense layer as a Cell, and the projection that the blocks share with it."""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import Tensor, nn

from mindspore_fused import ops
from mindspore_fused._runtime import (
    can_bypass,
    is_eager,
    leaf_for_rewriting,
    precision_flags,
    staged,
    without_amp,
)
from mindspore_fused.nn._layers import GELU
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._dense_fallback import as_rows, from_rows
from mindspore_fused.ops._precision import cast

NARROW = "_fused_is_narrow"  # Whether a Cell's products round to bfloat16. `fuse` sets it too.

_BY_FLAG = {"fp16": ms.float16, "fp32": ms.float32, "bf16": ms.bfloat16}


@staged
def compute_dtype_of(cell: nn.Cell) -> Any:
    return ms.bfloat16 if vars(cell).get(NARROW) else None


@staged
def _dtypes(owner: nn.Cell, child: str, x: Any) -> tuple[Any, Any]:
    """The input's, and `compute_dtype`. Eager amp would cast only inside MindSpore's ops."""
    cell = getattr(owner, child) if child else owner
    flags = precision_flags(cell) if is_eager() and cell.mixed_precision_type else {}
    dtype = next((_BY_FLAG[name] for name, is_set in flags.items() if is_set), x.dtype)
    return dtype, compute_dtype_of(cell)


def project(
    owner: nn.Cell, x: Tensor, weight: Tensor, bias: Any, activation: Any = None, child: str = ""
) -> Tensor:
    """`ops.dense` in the precision of `owner`, or of that child, which a graph cannot pass."""
    dtype, compute_dtype = _dtypes(owner, child, x)
    if dtype != x.dtype:
        x = without_amp(cast, x, dtype)
    return ops.dense(x, weight, bias, activation=activation, compute_dtype=compute_dtype)


@staged
def is_float(x: Any) -> bool:
    return isinstance(x, check.TENSORS) and x.dtype in check.FLOATS


@staged
def epilogue_for(cell: nn.Cell) -> str | None:
    """The name that `ops.dense` has for the Cell's activation, if it may stand in for that."""
    held, kind = cell.activation, type(cell.activation)
    if not isinstance(held, nn.Cell):
        is_gelu = held is ms.ops.gelu or held is ops.gelu
        return "gelu" if is_gelu else "relu" if held is ms.ops.relu or kind is ms.ops.ReLU else None
    if not can_bypass(held, cell):
        return None
    if kind in (nn.GELU, GELU) or getattr(kind, "_fused_is_gelu", False):
        return {"none": "gelu", "tanh": "gelu_tanh"}.get(held.approximate)
    is_relu = kind is nn.ReLU and type(held.relu) is ms.ops.ReLU
    return "relu" if is_relu else "silu" if kind is nn.SiLU else None


@staged
def has_stock_ops(cell: nn.Dense) -> bool:
    """A user may have replaced the ops that the Cell holds."""
    matmul = cell.matmul
    is_stock = type(matmul) is ms.ops.MatMul and matmul.transpose_b and not matmul.transpose_a
    return is_stock and (not cell.has_bias or type(cell.bias_add) is ms.ops.BiasAdd)


def is_product_and_bias(cell: nn.Dense) -> bool:
    """Whether that is all the Cell computes, so that its owner may add an activation to it."""
    return bool(has_stock_ops(cell) and cell.has_bias and not cell.activation_flag)


@leaf_for_rewriting
class Dense(nn.Dense):
    """Stock's arguments, Parameters and results. GELU, ReLU and SiLU run inside the kernel."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        weight_init: Any = None,
        bias_init: Any = None,
        has_bias: bool = True,
        activation: Any = None,
        dtype: Any = ms.float32,
        *,
        compute_dtype: Any = None,
    ) -> None:
        super().__init__(
            in_channels, out_channels, weight_init, bias_init, has_bias, activation, dtype
        )
        setattr(self, NARROW, check.is_narrow(compute_dtype))

    _stock_construct = nn.Dense.construct

    def construct(self, x: Tensor) -> Tensor:
        if not (is_float(x) and has_stock_ops(self)):
            return self._stock_construct(x)
        name = epilogue_for(self) if self.activation_flag else None
        y = project(self, x, self.weight, self.bias if self.has_bias else None, name)
        if name is not None or not self.activation_flag:
            return y
        return from_rows(self.activation(as_rows(y)), y)  # Stock's sees a matrix.

    def extend_repr(self) -> str:
        precision = ", compute_dtype=bfloat16" if vars(self).get(NARROW) else ""
        return f"{super().extend_repr()}{precision}"
