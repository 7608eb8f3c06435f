"""The bprops of Dense's backward kernels, in MindSpore's own ops and so to any order.

Stock's Dense has second derivatives, on which gradient penalties and `ms.jvp` rely.
"""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from mindspore_fused.ops._activations import GELU, RELU, SATURATION, SILU
from mindspore_fused.ops._dense_fallback import as_rows, from_rows
from mindspore_fused.ops._precision import cast

_times, _times_transposed = ops.MatMul(), ops.MatMul(transpose_b=True)
_transposed_times = ops.MatMul(transpose_a=True)


def _rows(x: Tensor) -> Tensor:
    return as_rows(cast(x, ms.float32))


def _like(values: Tensor, model: Tensor) -> Tensor:
    return cast(from_rows(values, model), model.dtype)


def of_input_grad(x: Tensor, weight: Tensor, dz: Tensor, narrow: int, _out: Any, g: Tensor) -> Any:
    of_weight = _transposed_times(_rows(dz), _rows(g))
    of_dz = _times_transposed(_rows(g), _rows(weight))
    return ops.zeros_like(x), _like(of_weight, weight), _like(of_dz, dz), None


def of_weight_grad(x: Tensor, weight: Tensor, dz: Tensor, narrow: int, _out: Any, g: Tensor) -> Any:
    of_x, of_dz = _times(_rows(dz), _rows(g)), _times_transposed(_rows(x), _rows(g))
    return _like(of_x, x), ops.zeros_like(weight), _like(of_dz, dz), None


def of_bias_grad(dz: Tensor, bias: Tensor, _out: Any, g: Any) -> Any:
    return ops.broadcast_to(cast(g[0], dz.dtype), dz.shape), ops.zeros_like(bias)


def of_activation_grad(z: Tensor, dy: Tensor, activation: int, _out: Any, g: Tensor) -> Any:
    slope, curvature = _derivatives(ops.clamp(_rows(z), -SATURATION, SATURATION), activation)
    return _like(_rows(g) * _rows(dy) * curvature, z), _like(_rows(g) * slope, z), None


def _derivatives(z: Tensor, activation: int) -> tuple[Tensor, Tensor]:
    """The first and the second."""
    if activation == RELU:
        return cast(z > 0, z.dtype), ops.zeros_like(z)
    if activation == GELU:
        density = ops.exp(z * z * -0.5) * 0.3989422804014327
        return ops.erfc(z * -0.7071067811865476) * 0.5 + z * density, density * (2 - z * z)
    # The other two are z * sigmoid(u), for u = k1 * z + k3 * z^3.
    k1, k3 = (1.0, 0.0) if activation == SILU else (1.5957691216057308, 0.07135481627260025)
    s, du = ops.sigmoid(z * (k1 + k3 * z * z)), k1 + 3 * k3 * z * z
    ds = s * (1 - s)
    return s + z * ds * du, ds * (2 * du + z * ((1 - 2 * s) * du * du + 6 * k3 * z))
