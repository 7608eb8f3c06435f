"""y = x * cos + turned(x) * sin, where `turned` maps each pair (a, b) of the last axis to (-b, a).

A pair is one value from each half in mode 0, and two neighbours in mode 1.
"""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from mindspore_fused._catalog._meaning import Array, Backward, sum_to
from mindspore_fused._catalog._op import Case, Cases, Op, passes_over_memory
from mindspore_fused._catalog._sample import Sample, Samples
from mindspore_fused._catalog._signature import Float, Integer, Like, Shape, Signature

MODES = HALVES, INTERLEAVED = 0, 1


def turned(x: Array, mode: int) -> Array:
    if mode == HALVES:
        a, b = np.split(x, 2, -1)
        return np.concatenate([-b, a], -1)
    return np.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)


def _input_gradient(dy: Array, cos: Array, sin: Array, mode: int) -> Array:
    return dy * cos - turned(dy * sin, mode)


def rotary(x: Array, cos: Array, sin: Array, mode: int = HALVES) -> tuple[Array, Backward]:
    def backward(dy: Array) -> tuple[Array, ...]:
        dcos, dsin = sum_to(dy * x, cos), sum_to(dy * turned(x, mode), sin)
        return _input_gradient(dy, cos, sin, mode), dcos, dsin

    return x * cos + turned(x, mode) * sin, backward


def _table_gradients(dy: Array, **inputs: Any) -> dict[str, Array]:
    _, dcos, dsin = rotary(**inputs)[1](dy)
    return {"dcos": dcos, "dsin": dsin}


_X, _TABLE, _MODE = Float("batch *rows size"), Float("*table_rows size"), Integer(*MODES)
_TABLES = {"cos": _TABLE, "sin": _TABLE}
ROTARY = Signature(
    "Rotary",
    {"x": _X, **_TABLES, "mode": _MODE},
    {"y": Like("x")},
    lambda **inputs: {"y": rotary(**inputs)[0]},
)
ROTARY_GRAD = Signature(
    "RotaryGrad",
    {"dy": _X, **_TABLES, "mode": _MODE},
    {"dx": Like("dy")},
    lambda **inputs: {"dx": _input_gradient(**inputs)},
)
ROTARY_TABLE_GRAD = Signature(
    "RotaryTableGrad",
    {"x": _X, **_TABLES, "dy": Like("x"), "mode": _MODE},
    {"dcos": Like("cos"), "dsin": Like("sin")},
    _table_gradients,
)


def _of(shape: Shape, table_rows: Shape, mode: int = HALVES) -> Sample:
    sizes: dict[str, Any] = {"batch": shape[0], "rows": shape[1:3], "size": shape[3]}
    return Sample(ROTARY, ROTARY_GRAD, ROTARY_TABLE_GRAD, **sizes, table_rows=table_rows, mode=mode)


def _in_each_mode(*calls: tuple[Shape, Shape]) -> list[Sample]:
    return [_of(shape, table_rows, mode) for shape, table_rows in calls for mode in MODES]


_VARIANTS = _in_each_mode(((2, 5, 3, 80), (1, 5, 1)), ((4, 3, 5, 22), (4, 1, 5)))
SAMPLES = Samples(
    [*_VARIANTS, _VARIANTS[0].but(dtypes={"cos": "float32", "sin": "float32"})],
    edges=_in_each_mode(
        ((0, 2, 3, 8), (1, 2, 1)),
        ((2, 0, 3, 8), (1, 0, 1)),
        ((2, 3, 0, 8), (2, 1, 1)),
        ((2, 2, 3, 0), (1, 2, 1)),
        ((1, 1, 1, 2), (1, 1, 1)),
        ((2, 3, 4, 18), (2, 3, 4)),
        ((3, 2, 2, 1030), (1, 1, 1)),
    ),
    large=_in_each_mode(((3, 130, 7, 128), (1, 130, 1))),
    huge=[_of((2**21 + 8, 2, 4, 128), (1, 2, 1)).but(ROTARY, ROTARY_GRAD)],
)


def _sample(shape: Shape, mode: int = HALVES) -> Sample:
    """`shape` is (B, S, H, D). The tables are (1, S, 1, D)."""
    return _of(shape, (1, shape[1], 1), mode)


def _spelled_out(chunk: Callable[..., Any], cat: Callable[..., Any]) -> Callable[..., Any]:
    def rotary(x: Any, cos: Any, sin: Any) -> Any:
        a, b = chunk(x, 2, -1)
        return x * cos + cat((-b, a), -1) * sin

    return rotary


def _stock(ms: Any) -> Callable[..., Any]:
    """Only Ascend has stock's op."""
    return _spelled_out(ms.ops.chunk, ms.ops.cat)


def _pytorch(torch: Any) -> Callable[..., Any]:
    return _spelled_out(torch.chunk, torch.cat)


OPS = [
    Op(
        "rotary_position_embedding",
        _sample,
        rotary,
        passes_over_memory(2, backward=4),  # Two of these are for the tables' gradients.
        Cases(
            ranks=(4,),
            axes="BATCHxTOKENSxHEADSxSIZE, with an even size",
            width_multiple=2,
            standard=[Case((4, 512, 12, 128))],
            quick=[Case((2, 256, 9, 64))],
            on_gpu=[Case((4, 4096, 32, 128))],
            checks=[Case((2, 37, 3, 64)), Case((2, 37, 3, 44), {"mode": INTERLEAVED})],
        ),
        stock=_stock,
        pytorch=_pytorch,
    )
]
