"""The ops on rows, on those of MindSpore's that on Ascend are CANN's fused ones."""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import Tensor, mint, ops

from mindspore_fused._catalog.dense import ACTIVATIONS
from mindspore_fused._catalog.gelu import FORMS
from mindspore_fused._runtime import Vendor, staged
from mindspore_fused.ops._precision import cast


def fits_rows(input: Any, *others: Any) -> bool:
    has_rows = 1 <= len(input.shape) <= 8 and 0 not in input.shape and input.shape != (-2,)
    return has_rows and all(t is None or t.dtype != ms.float64 for t in (input, *others))


def _layer_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    shape, dtype = input.shape[-1:], parameter_dtype(input, weight, bias)
    weight = mint.ones(shape, dtype=dtype) if weight is None else cast(weight, dtype)
    bias = mint.zeros(shape, dtype=dtype) if bias is None else cast(bias, dtype)
    return mint.nn.functional.layer_norm(input, shape, weight, bias, eps)


@staged
def parameter_dtype(input: Any, *parameters: Any) -> Any:
    """CANN takes one for both: the input's, or float32."""
    are_alike = all(p is None or p.dtype == input.dtype for p in parameters)
    return input.dtype if are_alike else ms.float32


def _residual_layer_norm(
    input: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    total = input + residual
    return _layer_norm(total, weight, bias, eps), total


def _rms_norm(x: Tensor, gamma: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    dtype = parameter_dtype(x, gamma)  # MindSpore wants that for x too.
    y, rstd = ops.rms_norm(cast(x, dtype), cast(gamma, dtype), eps)
    return cast(y, x.dtype), rstd


def _residual_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    total = input + residual
    gamma = mint.ones(total.shape[-1:], dtype=total.dtype) if weight is None else weight
    return _rms_norm(total, gamma, eps)[0], total


def _gelu(input: Tensor, bias: Tensor | None, use_tanh: int) -> Tensor:
    x = input if bias is None else input + cast(bias, input.dtype)
    return mint.nn.functional.gelu(x, approximate=FORMS[use_tanh])


def _gated_activation(gate: Tensor, up: Tensor, activation: int) -> Tensor:
    """CANN's SwiGLU would need the two copied into one tensor."""
    name = ACTIVATIONS[activation]
    if name == "silu":
        return mint.nn.functional.silu(gate) * up
    if name == "relu":
        return mint.nn.functional.relu(gate) * up
    return _gelu(gate, None, 1 if name == "gelu_tanh" else 0) * up


def _swiglu(input: Tensor) -> Tensor:
    return ops.swiglu(input, -1)


LAYER_NORM_VENDORS = {"Ascend": [Vendor("mint's layer_norm", _layer_norm, fits_rows)]}
RESIDUAL_VENDORS = {"Ascend": [Vendor("mint's layer_norm", _residual_layer_norm, fits_rows)]}
GELU_VENDORS = {"Ascend": [Vendor("mint's gelu", _gelu, fits_rows)]}
RMS_NORM_VENDORS = {"Ascend": [Vendor("MindSpore's rms_norm", _rms_norm, fits_rows)]}
RESIDUAL_RMS_NORM_VENDORS = {
    "Ascend": [Vendor("MindSpore's rms_norm", _residual_rms_norm, fits_rows)]
}
GATED_VENDORS = {"Ascend": [Vendor("mint's activation and product", _gated_activation, fits_rows)]}
SWIGLU_VENDORS = {"Ascend": [Vendor("MindSpore's swiglu", _swiglu, fits_rows)]}
