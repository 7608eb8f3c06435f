"""Matches a graph to a softmax cross-entropy of a matrix of logits."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mindspore_fused._probes import relative_error
from mindspore_fused.fusion._plans import CrossEntropy
from mindspore_fused.fusion.reading.arithmetic import NotArithmetic, axes_of, evaluate
from mindspore_fused.fusion.reading.graph import FLOATS, Graph, Node
from mindspore_fused.fusion.reading.rows import TOLERANCES
from mindspore_fused.fusion.reading.views import Mismatch, number

_SCALES = (1, 1e-3, 40)  # The last shows an epsilon inside the logarithm.
_REDUCTIONS: dict[str, Any] = {"none": lambda losses: losses, "mean": np.mean, "sum": np.sum}
_LARGEST_INPUT = 2**22


def _log_sum_exp(x: Any, axes: Any) -> Any:
    top = x.max(axes, keepdims=True)
    return top + np.log(np.exp(x - top).sum(axes, keepdims=True))


def _one_hot(labels: Any, classes: Any, on: Any, off: Any) -> Any:
    return np.where(labels[..., None] == np.arange(classes), on, off)


def _one_hot_op(labels: Any, classes: Any, on: Any, off: Any, axis: Any = -1) -> Any:
    return np.moveaxis(_one_hot(labels, classes, on, off), -1, int(axis))


# Beyond plain arithmetic. Each takes its node's inputs.
_OPS: dict[str, Any] = {
    "Log": np.log,
    "ReduceMax": lambda x, axes, *_: x.max(axes_of(axes)),
    "LogSumExp": lambda x, axes, *_: _log_sum_exp(x, axes_of(axes)),
    "LogSoftmax": lambda x, axes, *_: x - _log_sum_exp(x, axes_of(axes)),
    "Softmax": lambda x, axes, *_: np.exp(x - _log_sum_exp(x, axes_of(axes))),
    "OneHot": _one_hot_op,
}


def meaning(plan: CrossEntropy, given: Mapping[str, Any], _: Any = None) -> Any:
    logits, target = (given[name] for name in plan.operands)
    if plan.one_hot:
        target = _one_hot(target, logits.shape[1], *plan.one_hot)
    losses = (target * (_log_sum_exp(logits, 1) - logits)).sum(1)
    return np.asarray(_REDUCTIONS[plan.reduction](losses))


def match(graph: Graph) -> CrossEntropy:
    arguments = graph.find("Argument")
    if len(arguments) != 2 or graph.find("Weight", "MatMul"):
        raise Mismatch("it does other work too")
    for logits, target in itertools.permutations(arguments):
        for plan in _candidates(graph, logits, target):
            if all(_agree(graph, plan, logits, target, scale) for scale in _SCALES):
                return plan
    raise Mismatch("its formula differs, or its logits are no matrix")


def _candidates(graph: Graph, logits: Node, target: Node) -> Iterator[CrossEntropy]:
    if len(logits.shape) != 2 or logits.dtype not in FLOATS:
        return
    if np.prod(logits.shape) > _LARGEST_INPUT:
        raise Mismatch(f"it takes only logits of shape {logits.shape}, too large to probe")
    one_hots: list[Any] = [()] if target.shape == logits.shape and target.dtype in FLOATS else []
    if target.shape == logits.shape[:1] and target.dtype in ("int32", "int64"):
        values = [tuple(map(number, node.inputs[2:4])) for node in graph.find("OneHot")]
        one_hots = [pair for pair in values if None not in pair]
    for one_hot, reduction in itertools.product(one_hots, _REDUCTIONS):
        yield CrossEntropy((logits.value, target.value), one_hot, reduction)


def _agree(graph: Graph, plan: CrossEntropy, logits: Node, target: Node, scale: float) -> bool:
    rng, (rows, classes) = np.random.default_rng(0), logits.shape
    values = {logits: rng.normal(0.3, 1, logits.shape) * scale}
    if plan.one_hot:
        values[target] = rng.integers(classes, size=rows)
        values[target][1:2] = -1  # No class, as padding often has.
    else:
        values[target] = rng.random(logits.shape)  # Their sums need not be 1.
    try:
        got = evaluate(graph.nodes, values, _OPS)
    except NotArithmetic as op:
        raise Mismatch(f"it uses {op}, which is no plain arithmetic") from None
    want = meaning(plan, {node.value: value for node, value in values.items()})
    is_close = got.shape == want.shape and relative_error(got, want) < TOLERANCES[graph.coarsest]
    return bool(is_close)
