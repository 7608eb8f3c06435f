"""y = x * cdf(x), for x = input + bias and the normal distribution or its tanh approximation."""

from __future__ import annotations

import math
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
    Integer,
    Like,
    Maybe,
    Shape,
    Signature,
    Workspace,
)

FORMS = ("none", "tanh")  # By the value of `use_tanh`.

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def gelu(x: Array, bias: Array | None = None, approximate: str = "none") -> tuple[Array, Backward]:
    x = x if bias is None else x + bias
    if approximate == "tanh":
        k = math.sqrt(2 / math.pi)
        t = np.tanh(k * (x + 0.044715 * x**3))
        cdf, density = (1 + t) / 2, (1 - t * t) / 2 * k * (1 + 3 * 0.044715 * x * x)
    else:
        cdf, density = _erfc(-x / math.sqrt(2)) / 2, np.exp(-x * x / 2) / math.sqrt(2 * math.pi)

    def backward(dy: Array) -> tuple[Array, ...]:
        dx = dy * (cdf + x * density)
        return dx, sum_to(dx, bias)

    return x * cdf, backward


def _forward(input: Array, bias: Array, use_tanh: int) -> dict[str, Array]:
    return {"y": gelu(input, bias, FORMS[use_tanh])[0]}


def _gradients(input: Array, dy: Array, use_tanh: int, bias: Array = None) -> dict[str, Array]:
    dx, dbias = gelu(input, bias, FORMS[use_tanh])[1](dy)
    return {"dx": dx, "dbias": dbias}


_INPUT, _USE_TANH = Float("*rows cols"), Integer(0, 1)
GELU = Signature(
    "Gelu",
    {"input": _INPUT, "bias": Maybe(Float("cols")), "use_tanh": _USE_TANH},
    {"y": Like("input")},
    _forward,
)
GELU_GRAD = Signature(
    "GeluGrad",
    {"input": _INPUT, "dy": Like("input"), "use_tanh": _USE_TANH},
    {"dx": Like("input")},
    _gradients,
)
BIAS_GELU_GRAD = Signature(
    "BiasGeluGrad",
    {"input": _INPUT, "dy": Like("input"), "bias": Float("cols"), "use_tanh": _USE_TANH},
    {"dx": Like("input"), "dbias": Like("bias"), "workspace": Workspace},
    _gradients,
)

_PLAIN = Sample(GELU, GELU_GRAD, **SMALL_MATRIX, bias=None, use_tanh=0)
_BIASED = Sample(GELU, BIAS_GELU_GRAD, **SMALL_MATRIX, use_tanh=0)
SAMPLES = row_samples(_PLAIN, _PLAIN.but(use_tanh=1), _BIASED, _BIASED.but(use_tanh=1))


def _sample(kind: Sample, shape: Shape, approximate: str = "none") -> Sample:
    return kind.but(rows=shape[:-1], cols=shape[-1], use_tanh=FORMS.index(approximate))


def _stock(ms: Any) -> Callable[..., Any]:
    activate = ms.ops.gelu

    def gelu(x: Any, bias: Any = None) -> Any:
        return activate(x if bias is None else x + bias)

    return gelu


def _pytorch(torch: Any) -> Callable[..., Any]:
    return lambda x, bias=None: torch.nn.functional.gelu(x if bias is None else x + bias)


OPS = [
    Op(
        name,
        partial(_sample, kind),
        gelu,
        passes_over_memory(2, backward=3),
        row_cases([(3584, 3072)], {"approximate": "tanh"}),
        stock=_stock,
        pytorch=_pytorch,
    )
    for name, kind in (("gelu", _PLAIN), ("bias_gelu", _BIASED))
]
