"""y = activation(input @ weight.T + bias). `narrow` rounds each product's factors to bfloat16."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Callable

import numpy as np

from mindspore_fused._catalog._meaning import Array, Backward, sum_to, to_bfloat16
from mindspore_fused._catalog._op import Case, Cases, Op, Work
from mindspore_fused._catalog._sample import Sample, Samples
from mindspore_fused._catalog._signature import (
    Float,
    Integer,
    Like,
    Maybe,
    Shape,
    Signature,
    Workspace,
)
from mindspore_fused._catalog.gelu import gelu

ACTIVATIONS = ("gelu", "gelu_tanh", "relu", "silu")  # As in csrc/core/options.h.


def activate(z: Array, activation: str | None) -> tuple[Array, Callable[[Array], Array]]:
    if activation is None:
        return z, lambda dy: dy
    if activation == "relu":
        return np.maximum(z, 0), lambda dy: dy * (z > 0)
    if activation == "silu":
        sigmoid = (1 + np.tanh(z / 2)) / 2
        return z * sigmoid, lambda dy: dy * sigmoid * (1 + z * (1 - sigmoid))
    y, backward = gelu(z, None, "tanh" if activation == "gelu_tanh" else "none")
    return y, lambda dy: backward(dy)[0]


def _product(a: Array, b: Array, narrow: int) -> Array:
    return to_bfloat16(a) @ to_bfloat16(b) if narrow else a @ b


def _as_rows(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def dense(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    activation: str | None = None,
    compute_dtype: str | None = None,
) -> tuple[Array, Backward]:
    """Without the rounding of `compute_dtype`, which has no derivative."""
    y, through = activate(x @ weight.T + (0 if bias is None else bias), activation)

    def backward(dy: Array) -> tuple[Array, ...]:
        dz = through(dy)
        return dz @ weight, _as_rows(dz).T @ _as_rows(x), sum_to(dz, bias)

    return y, backward


def _forward(
    input: Array, weight: Array, bias: Array, narrow: int, activation: int | None = None
) -> dict[str, Array]:
    z = _product(input, weight.T, narrow) + (0 if bias is None else bias)
    return {"y": z if activation is None else activate(z, ACTIVATIONS[activation])[0], "z": z}


_LAYER = {"input": Float("*rows inputs"), "weight": Float("outputs inputs")}
_BIAS, _RESULT = Float("outputs"), Like("input", "*rows outputs")
_NARROW, _ACTIVATION = Integer(0, 1), Integer(*range(len(ACTIVATIONS)))

DENSE = Signature(
    "Dense", {**_LAYER, "bias": Maybe(_BIAS), "narrow": _NARROW}, {"y": _RESULT}, _forward
)
ACTIVATED_DENSE = Signature(
    "ActivatedDense",
    {**_LAYER, "bias": Maybe(_BIAS), "activation": _ACTIVATION, "narrow": _NARROW},
    {"y": _RESULT, "z": _RESULT},
    _forward,
)
ACTIVATION_GRAD = Signature(
    "ActivationGrad",
    {"z": Float("*rows outputs"), "dy": Like("z"), "activation": _ACTIVATION},
    {"dz": Like("z")},
    lambda z, dy, activation: {"dz": activate(z, ACTIVATIONS[activation])[1](dy)},
)
DENSE_INPUT_GRAD = Signature(
    "DenseInputGrad",
    {**_LAYER, "dz": _RESULT, "narrow": _NARROW},
    {"dx": Like("input")},
    lambda input, weight, dz, narrow: {"dx": _product(dz, weight, narrow)},
)
DENSE_WEIGHT_GRAD = Signature(
    "DenseWeightGrad",
    {**_LAYER, "dz": _RESULT, "narrow": _NARROW},
    {"dweight": Like("weight")},
    lambda input, weight, dz, narrow: {
        "dweight": _product(_as_rows(dz).T, _as_rows(input), narrow)
    },
)
DENSE_BIAS_GRAD = Signature(
    "DenseBiasGrad",
    {"dz": Float("*rows outputs"), "bias": _BIAS},
    {"dbias": Like("bias"), "workspace": Workspace},
    lambda dz, bias: {"dbias": sum_to(dz, bias)},
)


def _sample(
    shape: Shape, activation: str | None = None, compute_dtype: str | None = None, **given: Any
) -> Sample:
    """`shape` is that of the input, and then the count of outputs."""
    kernels = [ACTIVATED_DENSE, ACTIVATION_GRAD] if activation else [DENSE]
    kernels += [DENSE_INPUT_GRAD, DENSE_WEIGHT_GRAD] + [DENSE_BIAS_GRAD] * ("bias" not in given)
    if activation:
        given["activation"] = ACTIVATIONS.index(activation)
    sizes: dict[str, Any] = {"rows": shape[:-2], "inputs": shape[-2], "outputs": shape[-1]}
    return Sample(*kernels, **sizes, narrow=int(compute_dtype == "bfloat16"), **given)


# Values that float16 holds and bfloat16 rounds, and that keep z near the activations' knee.
_INEXACT = {"input": lambda values: np.clip(values, -3, 3) / 4 + np.float32(2**-10)}


def _both_ways(shape: Shape, activation: str | None = None, **given: Any) -> list[Sample]:
    return [
        _sample(shape, activation, dtype, edits=_INEXACT, **given) for dtype in (None, "bfloat16")
    ]


_SMALL = (19, 21, 70)
SAMPLES = Samples(
    variants=[
        *_both_ways((2, 3, 45, 37)),
        *_both_ways((1, 70, 9), bias=None),
        *[_sample(_SMALL, name, edits=_INEXACT) for name in ACTIVATIONS],
        _sample(_SMALL, "gelu", "bfloat16", bias=None),
        _sample(_SMALL, dtypes={"weight": "float32", "bias": "float32"}),
    ],
    edges=[
        *[_sample(shape, "relu") for shape in ((0, 8, 5), (3, 0, 5), (3, 8, 0), (1, 1, 1))],
        *_both_ways((4, 1031, 13)),  # Dot products.
        *_both_ways((13, 131, 3), "silu"),  # The same, with few outputs.
        *_both_ways((17, 3300, 50)),  # The weights as they lie, in several stretches.
        *_both_ways((263, 512, 135)),  # Packed, from lines that collide in the cache.
        *_both_ways((8300, 7, 3)),  # The weight's gradient in slices.
    ],
    large=[
        *_both_ways((1301, 801, 300), "silu"),
        *_both_ways((3, 1100, 2100)),
        *_both_ways((33, 1100, 1300), "gelu_tanh"),
        *_both_ways((20001, 40, 70)),
    ],
    huge=[_sample((2**21 + 1024, 1024, 2))],
)


def _work(
    shapes: Sequence[Shape], item_size: int, with_backward: bool, size: Shape, **_: Any
) -> Work:
    return 2 * (3 if with_backward else 1) * math.prod(size) / 1e9, "GFLOP"


def _stock(ms: Any) -> Callable[..., Any]:
    """As `nn.Dense` does it."""
    multiply, add = ms.ops.MatMul(transpose_b=True), ms.ops.BiasAdd()

    def dense(x: Any, weight: Any, bias: Any) -> Any:
        return add(multiply(x, weight), bias)

    return dense


def _pytorch(torch: Any) -> Any:
    return torch.nn.functional.linear


_CASES = Cases(
    ranks=(3,),
    axes="ROWSxINPUTSxOUTPUTS",
    standard=[Case((896, 768, 3072)), Case((32, 768, 3072)), Case((1, 4096, 4096))],
    quick=[Case((256, 256, 512))],
    on_gpu=[],
    checks=[
        Case((37, 100, 3)),
        Case((3, 70, 90), {"activation": "gelu", "bias": None}),
        Case((150, 4, 70), {"activation": "silu", "compute_dtype": "bfloat16"}),
    ],
)
OPS = [Op("dense", _sample, dense, _work, _CASES, stock=_stock, pytorch=_pytorch)]
