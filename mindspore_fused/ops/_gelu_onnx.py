"""GELU's erf form for an ONNX file. MindSpore's exporter knows neither Erf nor Erfc."""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from mindspore_fused._runtime import staged

# ErfForm of csrc/core/gelu_rule.h, from c8 down to c1.
_SHRINK = 0.3
_FIT = (
    0.0356747918,
    -0.157202244,
    0.206351632,
    -0.0536818413,
    0.128560637,
    0.0999138015,
    0.120753905,
    0.119629302,
)


def fitted_tail(left: Tensor) -> Tensor:
    """The normal distribution's cdf on [-14, 0], as the kernels compute it."""
    _require_float32(left)
    divisor = left * -_SHRINK + 1.0
    fit = 0.0
    for coefficient in _FIT:
        fit = ops.div(fit + coefficient, divisor)
    return fit * ops.exp(left * left * -0.5)


@staged
def _require_float32(x: Any) -> bool:
    if x.dtype != ms.float32:
        raise TypeError(
            "MindSpore cannot export erf to ONNX, and our stand-in is only as exact as float32. "
            "Export GELU in float32, or in its tanh form"
        )
    return True
