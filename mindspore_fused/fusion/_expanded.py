"""Recognises a LayerNorm or GELU that is spelled out in small ops, as converters leave them.

First its formula must have the right structure. Then it must give the right values on probes.
"""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any, Callable

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn

from mindspore_fused._catalog.gelu import gelu
from mindspore_fused._catalog.layer_norm import layer_norm
from mindspore_fused._probes import relative_error
from mindspore_fused.fusion import _grafts
from mindspore_fused.fusion._algebra import Formula, atom
from mindspore_fused.fusion._change import Change, Outcome, Skip, graft
from mindspore_fused.fusion._reading import Reader, Unreadable

_X = atom("x")
# The probes judge the coefficients, which sources round in many ways.
_GELUS = {
    (_X * (atom("erf", _X) + 1)).skeleton(): "none",
    (_X * (atom("tanh", (_X + _X**3) * 2) + 1)).skeleton(): "tanh",
    (_X * (atom("tanh", _X + _X**3) + 1)).skeleton(): "tanh",
    (_X * (atom("tanh", _X * (_X**2 + 1)) + 1)).skeleton(): "tanh",
}


def recognise(cell: nn.Cell) -> Outcome | None:
    """None for a cell that resembles neither."""
    if any(type(part).__module__.startswith("mindspore.") for _, part in cell.cells_and_names()):
        return None
    reader = Reader(cell)
    try:
        formula = reader.read(ms.float32).formula
        dtypes = tuple(
            (t, Reader(cell).read(t).dtype) for t in (ms.float32, ms.float16, ms.bfloat16)
        )
    except Unreadable:
        return None

    def confirmed(name: str, fused: type, fault: str | None, **settings: Any) -> Outcome:
        if fault:
            return Skip(f"it has the structure of a {name}, but {fault}")
        attributes = {f"_fused_{key}": value for key, value in settings.items()}
        return Change(f"{name}, from small ops", graft(fused, cell), attributes, True)

    if form := _GELUS.get(formula.skeleton()):
        fault = _probe(cell, 24, partial(gelu, approximate=form))
        return confirmed("GELU", _grafts.ExpandedGELU, fault, dtypes=dtypes, form=form)
    if found := _as_layer_norm(formula, reader.tensors):
        weight, bias, eps = found
        arrays = [None if t is None else t.asnumpy().astype(np.float64) for t in (weight, bias)]
        width = next((array.size for array in arrays if array is not None), 24)
        fault = _probe(cell, width, lambda x: layer_norm(x, arrays[0], arrays[1], eps))
        settings = {"dtypes": dtypes, "weight": weight, "bias": bias, "eps": eps}
        return confirmed("LayerNorm", _grafts.ExpandedLayerNorm, fault, **settings)

    names = {factor[0] for factor, _ in formula.factors()}
    has_root = any(power % 1 for _, power in formula.factors())
    if "erf" in names or (has_root and names & {"mean", "other mean"}):
        return Skip("it resembles a LayerNorm or GELU, but its formula differs")
    return None


def _as_layer_norm(formula: Formula, tensors: dict[int, Tensor]) -> tuple[Any, Any, float] | None:
    """Its weight, bias and epsilon."""
    shapes = {t.shape for t in tensors.values()}
    if len(shapes) > 1 or any(len(shape) != 1 or shape == (1,) for shape in shapes):
        return None
    under_roots = [
        group[1] for group, power in formula.factors() if (group[0], power) == ("group", -0.5)
    ]
    eps = under_roots[0].constant if under_roots else 0.0
    centered = _X - atom("mean", _X)
    variance = atom("mean", centered**2)
    normalized = centered / (variance + eps) ** 0.5
    for weight, bias in itertools.product([None, *tensors.values()], repeat=2):
        scaled = normalized if weight is None else normalized * atom("tensor", id(weight))
        if eps >= 0 and formula == (scaled if bias is None else scaled + atom("tensor", id(bias))):
            return weight, bias, eps
    return None


def _probe(cell: nn.Cell, width: int, meaning: Callable[..., Any]) -> str | None:
    rng = np.random.default_rng(0)
    for rows, scale in zip([(3,), (2, 3), (), (2, 1, 2), (5,)], (1, 1e-3, 4, 1e3, 1e-6)):
        x = (rng.normal(0.3, 1, (*rows, width)) * scale).astype(np.float32)
        try:
            got = cell.construct(Tensor(x)).asnumpy().astype(np.float64)
        except (RuntimeError, TypeError, ValueError):
            return f"it fails on a probe of shape {x.shape}"
        want = meaning(x.astype(np.float64))[0]
        if got.shape != want.shape or not relative_error(got, want) < 2e-5:
            return "it gives other values on probes"
    return None
