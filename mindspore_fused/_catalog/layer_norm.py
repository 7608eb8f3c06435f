"""y = (x - mean(x)) / sqrt(variance(x) + eps) * weight + bias, over the last axis."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

import numpy as np

from mindspore_fused._catalog._meaning import Array, Backward, sum_to
from mindspore_fused._catalog._op import (
    Op,
    passes_over_memory,
    row_cases,
)
from mindspore_fused._catalog._sample import (
    SMALL_MATRIX,
    Sample,
    row_samples,
)
from mindspore_fused._catalog._signature import (
    Float,
    Float32,
    Like,
    Maybe,
    Scalar,
    Shape,
    Signature,
    Workspace,
)


def layer_norm(
    x: Array, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5
) -> tuple[Array, Backward]:
    centered = x - x.mean(-1, keepdims=True)
    std = np.sqrt((centered**2).mean(-1, keepdims=True) + eps)
    z, gain = centered / std, 1 if weight is None else weight

    def backward(dy: Array) -> tuple[Array, ...]:
        g = dy * gain
        dx = (g - g.mean(-1, keepdims=True) - z * (g * z).mean(-1, keepdims=True)) / std
        return dx, sum_to(dy * z, weight), sum_to(dy, bias)

    return z * gain + (0 if bias is None else bias), backward


def _residual_layer_norm(
    x: Array, residual: Array, *affine: Array, **options: Any
) -> tuple[Array, Backward]:
    y, of_sum = layer_norm(x + residual, *affine, **options)

    def backward(dy: Array) -> tuple[Array, ...]:
        dx, *dparameters = of_sum(dy)
        return dx, dx, *dparameters

    return y, backward


def _forward(input: Array, residual: Array = 0, **rest: Any) -> dict[str, Array]:
    return {"y": layer_norm(input + residual, **rest)[0], "sum": input + residual}


def _gradients(
    input: Array, dy: Array, dsum: Array, weight: Array, eps: float, bias: Array = None
) -> dict[str, Array]:
    ones = np.ones(input.shape[-1])
    dx, dweight, dbias = layer_norm(input, ones if weight is None else weight, ones, eps)[1](dy)
    return {"dx": dx if dsum is None else dx + dsum, "dweight": dweight, "dbias": dbias}


_INPUT, _ROW = Float("*rows cols"), Maybe(Float("cols"))
LAYER_NORM = Signature(
    "LayerNorm",
    {"input": _INPUT, "weight": _ROW, "bias": _ROW, "eps": Scalar},
    {"y": Like("input")},
    _forward,
)
RESIDUAL_LAYER_NORM = Signature(
    "ResidualLayerNorm",
    {"input": _INPUT, "residual": Like("input"), "weight": _ROW, "bias": _ROW, "eps": Scalar},
    {"y": Like("input"), "sum": Like("input")},
    _forward,
)
LAYER_NORM_GRAD = Signature(
    "LayerNormGrad",
    {
        "input": _INPUT,
        "dy": Like("input"),
        "dsum": Maybe(Like("input")),
        "weight": _ROW,
        "eps": Scalar,
    },
    {
        "dx": Like("input"),
        "dweight": Float32("cols"),
        "dbias": Float32("cols"),
        "workspace": Workspace,
    },
    _gradients,
)
AFFINE_LAYER_NORM_GRAD = Signature(
    "AffineLayerNormGrad",
    {
        "input": _INPUT,
        "dy": Like("input"),
        "weight": Float("cols"),
        "bias": Float("cols"),
        "dsum": Maybe(Like("input")),
        "eps": Scalar,
    },
    {**LAYER_NORM_GRAD.outputs, "dweight": Like("weight"), "dbias": Like("bias")},
    _gradients,
)

_KERNELS = LAYER_NORM, RESIDUAL_LAYER_NORM, LAYER_NORM_GRAD
_AFFINE = Sample(*_KERNELS, AFFINE_LAYER_NORM_GRAD, **SMALL_MATRIX, eps=1e-5)
_BARE: dict[str, Any] = {"weight": None, "bias": None, "eps": 0.5}
SAMPLES = row_samples(
    _AFFINE,
    _AFFINE.but(*_KERNELS, **_BARE, dsum=None),
    _AFFINE.but(LAYER_NORM, AFFINE_LAYER_NORM_GRAD, dsum=None, eps=0.5),
)


def _sample(forward: Signature, shape: Shape, **options: Any) -> Sample:
    grad = LAYER_NORM_GRAD if "weight" in options else AFFINE_LAYER_NORM_GRAD
    plain = _AFFINE.but(forward, grad, rows=shape[:-1], cols=shape[-1], dsum=None)
    return plain.but(**options)


def _stock(ms: Any) -> Callable[..., Any]:
    normalize = ms.ops.LayerNorm(-1, -1, 1e-5)

    def layer_norm(x: Any, weight: Any, bias: Any) -> Any:
        return normalize(x, weight, bias)[0]

    return layer_norm


def _pytorch(torch: Any) -> Callable[..., Any]:
    return lambda x, weight, bias: torch.nn.functional.layer_norm(x, weight.shape, weight, bias)


def _after_a_sum(rival: Callable[..., Any], framework: Any) -> Callable[..., Any]:
    normalize = rival(framework)

    def residual_layer_norm(x: Any, residual: Any, weight: Any, bias: Any) -> Any:
        return normalize(x + residual, weight, bias)

    return residual_layer_norm


OPS = [
    Op(
        "layer_norm",
        partial(_sample, LAYER_NORM),
        layer_norm,
        passes_over_memory(2, backward=3),
        row_cases([(3584, 768), (512, 8192)], _BARE),
        lambda shape: {"normalized_shape": shape[-1:]},
        _stock,
        _pytorch,
    ),
    Op(
        "residual_layer_norm",
        partial(_sample, RESIDUAL_LAYER_NORM),
        _residual_layer_norm,
        passes_over_memory(4, backward=3),
        row_cases([(3584, 768)], _BARE),
        stock=partial(_after_a_sum, _stock),
        pytorch=partial(_after_a_sum, _pytorch),
    ),
]
