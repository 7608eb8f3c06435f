"""Matches a graph to a LayerNorm, an RMSNorm or a GELU."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mindspore_fused._catalog.gelu import gelu
from mindspore_fused._catalog.layer_norm import layer_norm
from mindspore_fused._catalog.rms_norm import rms_norm
from mindspore_fused._probes import relative_error
from mindspore_fused.fusion._plans import Gelu, LayerNorm, Path, RmsNorm, RowPlan, weights_of
from mindspore_fused.fusion.reading.arithmetic import NotArithmetic, evaluate
from mindspore_fused.fusion.reading.graph import Graph
from mindspore_fused.fusion.reading.views import Mismatch, is_a_row, number

# By the graph's coarsest dtype, to which its constants are rounded. Sources round them too.
TOLERANCES = {"float32": 2e-6, "float16": 2e-3, "bfloat16": 2e-2}
_SCALES = {
    "float32": (1, 4, 1e-3, 1e-6, 1e-9, 1e3, 1e9),
    "float16": (1, 4, 0.05),
    "bfloat16": (1, 4),
}
_LARGEST_INPUT = 2**20
_MOST_OPS = 100


def meaning(plan: RowPlan, given: Mapping[str, Any], weights: Mapping[Path, Any]) -> Any:
    x = given[plan.operands[0]]
    if isinstance(plan, Gelu):
        return gelu(x, approximate=plan.approximate)[0]
    if isinstance(plan, RmsNorm):
        return rms_norm(x, weights[plan.weight].ravel() if plan.weight else None, plan.eps)[0]
    weight, bias = (weights[path].ravel() if path else None for path in (plan.weight, plan.bias))
    return layer_norm(x, weight, bias, plan.eps)[0]


def match(graph: Graph) -> RowPlan:
    probes = _probes(graph)
    for plan in _candidates(graph):
        if _agree(graph, plan, probes):
            return plan
    raise Mismatch("its formula differs")


def computes(graph: Graph, plan: RowPlan) -> bool:
    try:
        probes = _probes(graph)
    except Mismatch:
        return False
    paths = weights_of(plan)
    given, weights, _ = probes[0]
    return (tuple(given), set(weights)) == (plan.operands, paths) and _agree(graph, plan, probes)


def _agree(graph: Graph, plan: RowPlan, probes: list[Any]) -> bool:
    tolerance = TOLERANCES[graph.coarsest]
    with np.errstate(all="ignore"):
        return all(
            relative_error(got, meaning(plan, given, weights), 1e-30) < tolerance
            for given, weights, got in probes
        )


def _candidates(graph: Graph) -> Iterator[RowPlan]:
    operands = (graph.find("Argument")[0].value,)
    paths = [node.value for node in graph.find("Weight")]
    if not paths:
        yield from (Gelu(operands, form) for form in ("none", "tanh"))
    numbers = {number(node) for node in graph.find("Constant") if not isinstance(node.value, tuple)}
    epsilons = sorted({0.0} | {n for n in numbers if n is not None and 0 < n < math.inf})
    for weight, bias in dict.fromkeys(itertools.permutations([*paths, (), ()][:2])):
        yield from (LayerNorm(operands, weight, bias, eps) for eps in epsilons)
    if len(paths) < 2:
        yield from (RmsNorm(operands, (*paths, ())[0], eps) for eps in epsilons)


def _probes(graph: Graph) -> list[Any]:
    """The arguments, the weights and the graph's result."""
    arguments, weights = graph.find("Argument"), graph.find("Weight")
    is_small = len(weights) <= 2 and len(graph.nodes) <= _MOST_OPS and not graph.find("MatMul")
    if len(arguments) != 1 or not is_small or graph.output.shape != arguments[0].shape:
        raise Mismatch("it does other work too")
    x = arguments[0]
    if not x.shape or not all(is_a_row(weight, x) for weight in weights):
        raise Mismatch("it has a Parameter that does not lie along the last axis")
    if math.prod(x.shape) > _LARGEST_INPUT:
        raise Mismatch(f"it takes only an input of shape {x.shape}, which is too large to probe")
    rng = np.random.default_rng(0)
    probes = []
    for scale in _SCALES[graph.coarsest]:
        values = {node: rng.normal(size=node.shape) for node in weights}
        values[x] = rng.normal(0.3, 1, x.shape) * scale
        try:
            got = evaluate(graph.nodes, values)
        except NotArithmetic as op:
            raise Mismatch(f"it uses {op}, which is no plain arithmetic") from None
        probes.append(({x.value: values[x]}, {node.value: values[node] for node in weights}, got))
    return probes
