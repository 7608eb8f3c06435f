"""LayerNorm and GELU on `mint`'s ops, which on Ascend are CANN's fused ones."""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import Tensor, mint

from mindspore_fused._catalog.gelu import FORMS
from mindspore_fused._runtime import Vendor, staged
from mindspore_fused.ops._precision import cast


def _fits(input: Any, *others: Any) -> bool:
    has_rows = 1 <= len(input.shape) <= 8 and 0 not in input.shape and input.shape != (-2,)
    return has_rows and all(t is None or t.dtype != ms.float64 for t in (input, *others))


def _layer_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    shape, dtype = input.shape[-1:], _parameter_dtype(input, weight, bias)
    weight = mint.ones(shape, dtype=dtype) if weight is None else cast(weight, dtype)
    bias = mint.zeros(shape, dtype=dtype) if bias is None else cast(bias, dtype)
    return mint.nn.functional.layer_norm(input, shape, weight, bias, eps)


@staged
def _parameter_dtype(input: Any, *parameters: Any) -> Any:
    """CANN takes one for both: the input's, or float32."""
    are_alike = all(p is None or p.dtype == input.dtype for p in parameters)
    return input.dtype if are_alike else ms.float32


def _residual_layer_norm(
    input: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    total = input + residual
    return _layer_norm(total, weight, bias, eps), total


def _gelu(input: Tensor, bias: Tensor | None, use_tanh: int) -> Tensor:
    x = input if bias is None else input + cast(bias, input.dtype)
    return mint.nn.functional.gelu(x, approximate=FORMS[use_tanh])


LAYER_NORM_VENDORS = {"Ascend": [Vendor("mint's layer_norm", _layer_norm, _fits)]}
RESIDUAL_VENDORS = {"Ascend": [Vendor("mint's layer_norm", _residual_layer_norm, _fits)]}
GELU_VENDORS = {"Ascend": [Vendor("mint's gelu", _gelu, _fits)]}
