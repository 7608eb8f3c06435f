"""Calls to try on a Cell that no example has called. A wrong one only fails to compile or match."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from typing import Any

from mindspore_fused.fusion.reading.calls import Call, Operand, dtype_name
from mindspore_fused.fusion.reading.settings import Survey, is_weight

_BATCH, _LENGTH, _WIDTH = 2, 5, 24


def _required(defaults: Mapping[str, Any]) -> list[str]:
    return [name for name, value in defaults.items() if value is inspect.Parameter.empty]


def loss_guesses(survey: Survey, defaults: Mapping[str, Any]) -> list[list[Call]]:
    """Logits, and then labels or probabilities. A loss often keeps its count of classes."""
    logits, target = _required(defaults)
    kept = [size for size in survey.constants if type(size) is int and size > 2]
    return [
        [
            {logits: Operand((_LENGTH, classes)), target: given}
            for classes in dict.fromkeys([_WIDTH, *kept[:2]])
            for given in (Operand((_LENGTH,), "int32"), Operand((_LENGTH, classes)))
        ]
    ]


def could_be_a_loss(defaults: Mapping[str, Any]) -> bool:
    return len(_required(defaults)) == 2


def guesses(survey: Survey, defaults: Mapping[str, Any], attends: bool) -> list[list[Call]]:
    """Each inner list has alternatives, of which one is enough."""
    required = _required(defaults)
    widths = _widths(survey)
    if not attends:
        shapes = [(*rows, widths[0]) for rows in ((2, 3), (3,), (2, 3, 2))]
        shapes += [(2, 3, width) for width in widths[1:]]
        return [[dict.fromkeys(required, Operand(shape)) for shape in shapes]]

    batch, length = _fixed_sizes(survey, widths)
    dtypes = [dtype_name(v.dtype) for v in survey.values if is_weight(v) and v.ndim > 1]
    dtype = "float16" if dtypes[:1] == ["float16"] else "float32"
    shapes = [(batch, length, width) for width in widths] if dtypes else [(2, 3, 5, 8), (2, 5, 8)]
    plain = [dict.fromkeys(required, Operand(shape, dtype)) for shape in shapes]
    masks = [(batch, 1, 1, length), (batch, length), (batch, length, length)]

    def masked(name: str) -> list[Call]:
        return [{**plain[0], name: Operand(shape, dtype)} for shape in masks]

    named = [name for name in defaults if "mask" in name.lower() or "bias" in name.lower()]
    if named:
        return [masked(named[0])] if named[0] in required else [plain, masked(named[0])]
    # A converter names its arguments x, x0 and so on.
    return [masked(required[-1]) + plain if len(required) in (2, 4) else plain]


def _widths(survey: Survey) -> list[int]:
    shapes = [value.shape for value in survey.values if is_weight(value) and value.ndim]
    matrices = [shape for shape in shapes if len(shape) == 2]
    sizes = [size for shape in matrices or shapes for size in shape[::-1] if size > 1]
    return sorted(dict.fromkeys(sizes), key=sizes.count, reverse=True)[:2] or [_WIDTH]


def _fixed_sizes(survey: Survey, widths: list[int]) -> tuple[int, int]:
    """A converted Cell often keeps the shape of its heads."""
    for shape in survey.constants:
        is_shape = isinstance(shape, tuple) and [type(size) for size in shape] == [int] * 4
        if is_shape and math.prod(shape[2:]) in widths and 0 not in shape:
            return shape[0] if shape[0] > 0 else _BATCH, shape[1] if shape[1] > 0 else _LENGTH
    return _BATCH, _LENGTH
