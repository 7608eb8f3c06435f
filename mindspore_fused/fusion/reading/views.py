"""Sees through reshapes, transposes, casts and constant factors, however a Cell orders them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mindspore_fused.fusion.reading.arithmetic import NotArithmetic, evaluate
from mindspore_fused.fusion.reading.graph import FLOATS, LAYOUT_OPS, Node, needed_by

# The order in which a tensor lists the elements of its source: (count, stride), outermost first.
Order = tuple[tuple[int, int], ...]


class Mismatch(Exception):
    """Says how a graph differs from what was looked for, in words for the report."""


def _merged(runs: Sequence[tuple[int, int]]) -> Order:
    order: list[tuple[int, int]] = []
    for count, stride in runs:
        if order and order[-1][1] == count * stride:
            order[-1] = (order[-1][0] * count, stride)
        elif count > 1:
            order.append((count, stride))
    return tuple(order)


def _by_axis(order: Order, shape: Sequence[int]) -> list[list[tuple[int, int]]]:
    left = list(order)
    axes = []
    for size in shape:
        runs = []
        while size > 1:
            count, stride = left.pop(0)
            taken = min(count, size)
            if count % taken or size % taken:
                raise Mismatch("its reshapes mix up the axes")
            if taken < count:
                left.insert(0, (count // taken, stride))
            runs.append((taken, stride * count // taken))
            size //= taken
        axes.append(runs)
    return axes


def in_order(shape: Sequence[int], axes: Sequence[int] | None = None) -> Order:
    """That of a source of this shape, with its axes transposed."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return _merged([(shape[axis], strides[axis]) for axis in axes or range(len(shape))])


def is_a_row(weight: Node, x: Node) -> bool:
    return weight.shape[-1:] == x.shape[-1:] == (math.prod(weight.shape),)


def number(node: Node) -> float | None:
    """Its value, if it is one number that no argument or weight affects."""
    nodes = needed_by(node) if math.prod(node.shape) == 1 else ()
    try:
        value = evaluate(nodes, {}) if nodes else None
    except NotArithmetic:
        return None
    return None if value is None else float(np.reshape(value, ()))


class View(NamedTuple):
    """A node is `source * factor`, in another order. Before a dropout, if it has one."""

    source: Node
    order: Order
    factor: float = 1.0
    dropouts: tuple[Node, ...] = ()

    @property
    def is_in_order(self) -> bool:
        return self.order == in_order(self.source.shape)

    @property
    def is_plain(self) -> bool:
        return self.is_in_order and self.factor == 1 and not self.dropouts


def view(node: Node) -> View:
    if node.op in LAYOUT_OPS:
        inner = view(node.inputs[0])
        return inner._replace(order=_rearranged(inner.order, node))
    if node.op == "Cast" and node.dtype in FLOATS:
        return view(node.inputs[0])
    if node.op == "Dropout":
        inner = view(node.inputs[0])
        return inner._replace(dropouts=(*inner.dropouts, node))
    if node.op in ("Mul", "Div"):
        left, right = node.inputs[:2]
        for tensor, other in [(left, right), (right, left)][: 2 if node.op == "Mul" else 1]:
            if factor := number(other):
                inner = view(tensor)
                scaled = inner.factor * factor if node.op == "Mul" else inner.factor / factor
                return inner._replace(factor=scaled)
    return View(node, in_order(node.shape))


def _rearranged(order: Order, node: Node) -> Order:
    if node.op == "Reshape":
        return order
    before = node.inputs[0].shape
    axes = _by_axis(order, before)
    if node.op == "Transpose":
        return _merged([run for axis in node.inputs[1].value for run in axes[axis]])
    axes = [[]] * (len(node.shape) - len(before)) + axes
    return _merged([run for runs, size in zip(axes, node.shape) for run in runs or [(size, 0)]])
