"""Copies of a Cell to compile and to run, so that the Cell itself is never touched."""

from __future__ import annotations

from types import MethodType
from typing import Any, Callable

import mindspore as ms
import numpy as np
from mindspore import Parameter, ParameterTuple, Tensor, nn

from mindspore_fused._runtime import copy_cell, precision_flags
from mindspore_fused.fusion._change import original_class
from mindspore_fused.fusion._plans import Path
from mindspore_fused.fusion.reading.settings import is_weight


def copy_tree(
    root: nn.Cell,
    class_for: Callable[[nn.Cell], type],
    tensor_for: Callable[[Path, Tensor], Tensor],
    finish: Callable[[nn.Cell, nn.Cell], None],
) -> nn.Cell:
    """Copies the Cells and the containers in them. `finish` gets each Cell and its copy."""
    twins: dict[int, Any] = {}

    def convert(path: Path, value: Any) -> Any:
        if isinstance(value, Tensor):
            return tensor_for(path, value)
        if isinstance(value, nn.Cell):
            if id(value) not in twins:
                twins[id(value)] = value  # Should it refer to itself.
                twins[id(value)] = copy_cell(
                    value, class_for(value), lambda name, part: convert((*path, name), part)
                )
                _rebind_construct(value, twins[id(value)])
                finish(value, twins[id(value)])
            return twins[id(value)]
        if type(value) in (list, tuple, ParameterTuple):
            items = [convert((*path, i), item) for i, item in enumerate(value)]
            return items if type(value) is list else tuple(items)
        if type(value) is dict:
            return {key: convert((*path, key), item) for key, item in value.items()}
        return value

    return convert((), root)


def _rebind_construct(cell: nn.Cell, twin: nn.Cell) -> None:
    own = vars(cell).get("construct")
    if isinstance(own, MethodType) and own.__self__ is cell:
        vars(twin)["construct"] = MethodType(own.__func__, twin)


class StandIn:
    """An unfused Cell with the settings of another, and weights of its own.

    With `rng` they are random, and else zeros that take no memory. `widened` leaves out `to_float`
    and makes them float32.
    """

    def __init__(
        self,
        cell: nn.Cell,
        *,
        training: bool = False,
        widened: bool = False,
        rng: np.random.Generator | None = None,
    ) -> None:
        self.weights: dict[Path, Parameter] = {}

        def tensor_for(path: Path, tensor: Tensor) -> Tensor:
            if not is_weight(tensor):
                return tensor
            if path not in self.weights:
                is_half = tensor.dtype in (ms.float16, ms.bfloat16)
                dtype = ms.float32 if widened and is_half else tensor.dtype
                values = Tensor(_values(tensor.shape, rng), dtype)
                self.weights[path] = Parameter(values, f"weight_{len(self.weights)}")
            return self.weights[path]

        def finish(original: nn.Cell, twin: nn.Cell) -> None:
            twin.add_flags(training=training, **({} if widened else precision_flags(original)))

        self.cell = copy_tree(cell, original_class, tensor_for, finish)


def _values(shape: tuple[int, ...], rng: np.random.Generator | None) -> np.ndarray:
    if rng is None:
        return np.zeros(shape, np.float32)
    # A matrix keeps the size of what it multiplies, so a softmax after it is not saturated.
    scale = np.prod(shape) ** -0.25 if len(shape) > 1 else 1
    return np.asarray(rng.standard_normal(shape, np.float32) * np.float32(scale))
