"""Computes a graph in float64, if it has only smooth arithmetic.

Two such formulas that agree from tiny numbers to huge ones are the same, however they are spelled.
A clamp or a selection could hide between the probes, so it has no meaning here.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, Callable

import numpy as np

from mindspore_fused.fusion.reading.graph import FLOATS, Node

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Square": np.square,
    "SquaredDifference": lambda a, b: np.square(a - b),
    "Sqrt": np.sqrt,
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "Reciprocal": lambda x: 1 / x,
    "Erf": np.vectorize(math.erf, otypes=[float]),
    "Erfc": np.vectorize(math.erfc, otypes=[float]),
    "Exp": np.exp,
    "Tanh": np.tanh,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {"ReduceMean": np.mean, "ReduceSum": np.sum}


class NotArithmetic(Exception):
    """Names the op."""


def evaluate(
    nodes: Iterable[Node],
    given: Mapping[Node, Any],
    more_ops: Mapping[str, Callable[..., Any]] | None = None,
) -> Any:
    """The value of the last node."""
    values = dict(given)
    with np.errstate(all="ignore"):
        for node in nodes:
            if node not in values:
                inputs = [values[source] for source in node.inputs]
                op = (more_ops or {}).get(node.op)
                values[node] = np.reshape(op(*inputs), node.shape) if op else _apply(node, inputs)
    return values[node]


def axes_of(given: Any) -> tuple[int, ...] | None:
    return None if given is None else tuple(np.ravel(given).astype(int)) or None


def _apply(node: Node, inputs: list[Any]) -> Any:
    if node.op == "Constant":
        return node.value.astype(np.float64) if node.dtype in FLOATS else node.value
    is_of_labels = node.op == "Cast" and {node.dtype, node.inputs[0].dtype} <= {"int32", "int64"}
    if node.dtype not in FLOATS and not is_of_labels:
        raise NotArithmetic(node.op)
    if node.op in _ELEMENTWISE:
        return _ELEMENTWISE[node.op](*[np.asarray(x, np.float64) for x in inputs])
    if node.op in _REDUCTIONS:
        return _REDUCTIONS[node.op](inputs[0], axes_of(inputs[1])).reshape(node.shape)
    if node.op in ("Var", "Std"):
        variance = np.var(inputs[0], axes_of(inputs[1]), ddof=inputs[2]).reshape(node.shape)
        return variance if node.op == "Var" else np.sqrt(variance)
    if node.op in ("Cast", "ScalarToTensor", "Reshape"):
        return np.reshape(inputs[0], node.shape)
    if node.op == "BroadcastTo":
        return np.broadcast_to(inputs[0], node.shape)
    if node.op == "Transpose":
        return inputs[0].transpose(inputs[1])
    raise NotArithmetic(node.op)
