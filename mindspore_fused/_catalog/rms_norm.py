"""y = x * rstd * weight, for rstd = 1 / sqrt(mean(x * x) + eps) over the last axis."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, Callable

import numpy as np

from mindspore_fused._catalog._meaning import Array, Backward, sum_to
from mindspore_fused._catalog._op import Case, Cases, Op, passes_over_memory, row_cases
from mindspore_fused._catalog._sample import SMALL_MATRIX, Sample, row_samples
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


def inverse_rms(x: Array, epsilon: float = 1e-6) -> Array:
    return 1 / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon)


def rms_norm(x: Array, gamma: Array | None = None, epsilon: float = 1e-6) -> tuple[Array, Backward]:
    rstd = inverse_rms(x, epsilon)
    z, gain = x * rstd, 1 if gamma is None else gamma

    def backward(dy: Array, drstd: Array = 0) -> tuple[Array, ...]:
        g = dy * gain
        dx = (g - z * (g * z).mean(-1, keepdims=True)) * rstd
        return dx - drstd * rstd**3 * x / x.shape[-1], sum_to(dy * z, gamma)

    return z * gain, backward


def _residual_rms_norm(
    x: Array, residual: Array, weight: Array | None = None, eps: float = 1e-6
) -> tuple[Array, Backward]:
    y, of_sum = rms_norm(x + residual, weight, eps)

    def backward(dy: Array) -> tuple[Array, ...]:
        dx, dweight = of_sum(dy)
        return dx, dx, dweight

    return y, backward


def _forward(x: Array, gamma: Array, epsilon: float) -> dict[str, Array]:
    return {"y": rms_norm(x, gamma, epsilon)[0], "rstd": inverse_rms(x, epsilon)}


def _residual_forward(input: Array, residual: Array, weight: Array, eps: float) -> dict[str, Array]:
    return {"y": rms_norm(input + residual, weight, eps)[0], "sum": input + residual}


def _gradients(
    input: Array, dy: Array, dsum: Array, eps: float, weight: Array = None, drstd: Array = None
) -> dict[str, Array]:
    backward = rms_norm(input, np.ones(input.shape[-1]) if weight is None else weight, eps)[1]
    dx, dweight = backward(dy, 0 if drstd is None else drstd)
    return {"dx": dx if dsum is None else dx + dsum, "dweight": dweight}


_INPUT, _ROW, _PER_ROW = Float("*rows cols"), Float("cols"), Float32("*rows 1")
RMS_NORM = Signature(
    "RmsNorm",
    {"x": _INPUT, "gamma": _ROW, "epsilon": Scalar},
    {"y": Like("x"), "rstd": _PER_ROW},
    _forward,
)
RESIDUAL_RMS_NORM = Signature(
    "ResidualRmsNorm",
    {"input": _INPUT, "residual": Like("input"), "weight": Maybe(_ROW), "eps": Scalar},
    {"y": Like("input"), "sum": Like("input")},
    _residual_forward,
)
RMS_NORM_GRAD = Signature(
    "RmsNormGrad",
    {
        "input": _INPUT,
        "dy": Like("input"),
        "weight": _ROW,
        "dsum": Maybe(Like("input")),
        "drstd": Maybe(_PER_ROW),
        "eps": Scalar,
    },
    {"dx": Like("input"), "dweight": Like("weight"), "workspace": Workspace},
    _gradients,
)
BARE_RMS_NORM_GRAD = Signature(
    "BareRmsNormGrad",
    {"input": _INPUT, "dy": Like("input"), "dsum": Maybe(Like("input")), "eps": Scalar},
    {**RMS_NORM_GRAD.outputs, "dweight": Float32("cols")},
    _gradients,
)

_PLAIN = Sample(RMS_NORM, RMS_NORM_GRAD, **SMALL_MATRIX, dsum=None, epsilon=0.5, eps=0.5)
_RESIDUAL = Sample(RESIDUAL_RMS_NORM, RMS_NORM_GRAD, **SMALL_MATRIX, drstd=None, eps=1e-6)
_BARE = _RESIDUAL.but(RESIDUAL_RMS_NORM, BARE_RMS_NORM_GRAD, weight=None, eps=0.5)
_SAMPLES = row_samples(_PLAIN, _RESIDUAL, _BARE, _BARE.but(dsum=None))
_MIXED = _RESIDUAL.but(dtypes={"weight": "float32"})  # row_samples does this for gamma alone.
_HUGE = _PLAIN.but(rows=(2**21 + 2048,), cols=1024)  # Half the usual, and still past 2**31.
SAMPLES = replace(_SAMPLES, variants=[*_SAMPLES.variants, _MIXED], huge=[_HUGE])


def _sample(shape: Shape, **options: Any) -> Sample:
    return _PLAIN.but(rows=shape[:-1], cols=shape[-1], drstd=None, **options)


def _residual_sample(shape: Shape, **options: Any) -> Sample:
    kind = _BARE if "weight" in options else _RESIDUAL
    return kind.but(rows=shape[:-1], cols=shape[-1], dsum=None, **options)


def _cases(**options: Any) -> Cases:
    """With few checks, because those of LayerNorm try the same row code on other widths."""
    return replace(row_cases([(2048, 1536)]), checks=[Case((37, 768)), Case((37, 100), options)])


def _stock(ms: Any) -> Callable[..., Any]:
    """Spelled out as models do, because only Ascend has stock's op."""
    rsqrt = ms.ops.rsqrt

    def rms_norm(x: Any, weight: Any) -> Any:
        wide = x.float()
        return (wide * rsqrt((wide * wide).mean(-1, True) + 1e-6)).astype(x.dtype) * weight

    return rms_norm


def _pytorch(torch: Any) -> Callable[..., Any]:
    return lambda x, weight: torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-6)


def _after_a_sum(rival: Callable[..., Any], framework: Any) -> Callable[..., Any]:
    normalize = rival(framework)

    def residual_rms_norm(x: Any, residual: Any, weight: Any) -> Any:
        return normalize(x + residual, weight)

    return residual_rms_norm


OPS = [
    Op(
        "rms_norm",
        _sample,
        rms_norm,
        passes_over_memory(2, backward=3),
        _cases(epsilon=0.5),
        stock=_stock,
        pytorch=_pytorch,
    ),
    Op(
        "residual_rms_norm",
        _residual_sample,
        _residual_rms_norm,
        passes_over_memory(4, backward=3),
        _cases(weight=None, eps=0.5),
        stock=partial(_after_a_sum, _stock),
        pytorch=partial(_after_a_sum, _pytorch),
    ),
]
