"""Matches a graph to attention with its projections, from the result back to the arguments."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from mindspore_fused._catalog.attention import attention
from mindspore_fused.fusion._plans import Attention, Mask, Path, Projection
from mindspore_fused.fusion.reading.graph import FLOATS, Graph, Node, needed_by
from mindspore_fused.fusion.reading.views import Mismatch, View, in_order, is_a_row, number, view

# Where the batch, heads, sequence and head size are in a projection's result.
_AXES = {"BSHD": (0, 2, 1, 3), "SBHD": (1, 2, 0, 3)}
_MOST_OPS = 300


def meaning(plan: Attention, given: Mapping[str, Any], weights: Mapping[Path, Any]) -> Any:
    def project(x: Any, projection: Projection) -> Any:
        weight = weights[projection.weight].reshape(projection.shape)
        bias = weights[projection.bias].ravel() if projection.bias else 0
        return x @ (weight.T if projection.is_out_by_in else weight) + bias

    inputs = [given[name] for name in plan.operands]
    flat = map(project, inputs, plan.projections[:3])
    q, k, v = (x.reshape(*x.shape[:2], plan.heads, -1) for x in flat)
    bias = None
    if plan.mask:
        axes, factor, offset, outer_factor, _ = plan.mask
        bias = (inputs[3] * factor + offset) * outer_factor
        sizes = dict(zip(axes, bias.shape))
        bias = bias.reshape([sizes.get(axis, 1) for axis in range(4)]) if axes else bias
    out = attention(q, k, v, None, bias, False, plan.scale, plan.layout)[0]
    out = out.reshape(*q.shape[:2], -1)
    return project(out, plan.projections[3]) if len(plan.projections) > 3 else out


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Mismatch(otherwise)


def match(graph: Graph) -> Attention:
    _require(graph.output.dtype, "it returns more than the result")
    softmaxes = graph.find("Softmax")
    _require(softmaxes, "its softmax is spelled out")
    _require(len(softmaxes) == 1 and len(graph.nodes) <= _MOST_OPS, "it does other work too")
    (softmax,) = softmaxes
    axis = softmax.inputs[1].value
    _require(
        axis in (-1, (-1,), len(softmax.shape) - 1, (len(softmax.shape) - 1,)),
        "its softmax is not over the keys",
    )

    result = view(graph.output)
    context, last = result, []
    if not _weighs(result.source, softmax):
        projection, context = _projection(result.source, "it does other work too")
        _require(result.is_in_order and result.factor == 1, "it does other work too")
        _require(not context.dropouts, "it has a dropout before the output projection")
        last.append(projection)
    _require(_weighs(context.source, softmax) and context.factor == 1, "it does other work too")
    weights, values = context.source.inputs
    probabilities = view(weights)
    _require(probabilities.is_in_order and probabilities.factor == 1, "it rescales the softmax")

    product, scale, mask = _scores(softmax)
    queries, keys = product.inputs
    heads = [view(node) for node in (queries, keys, values)]
    unprojected = "its query, key and value are not three plain projections of its arguments"
    projected = [_projection(head.source, unprojected) for head in heads]
    for head, (_, x) in zip(heads, projected):
        is_argument = x.source.op == "Argument" and len(x.source.shape) == 3
        _require(is_argument and x.is_plain and not head.dropouts, unprojected)
    _require(heads[2].factor == 1, unprojected)

    inputs = [x.source for _, x in projected]
    size = queries.shape[-1]
    _require(values.shape[-1] == size, "its values have another head size than its keys")
    count = _outputs(projected[0][0]) // size
    shapes = [(*x.shape[:2], count, size) for x in inputs]
    layout = _layout(shapes, heads, context, softmax)
    _require(graph.output.shape[:-1] == shapes[0][:2], "it reshapes its result")

    b, _, s, _ = _AXES[layout]
    scores = (shapes[0][b], count, shapes[0][s], shapes[1][s])
    argument, added = _mask(scores, *mask) if mask else ((), ())
    return Attention(
        operands=(*[x.value for x in inputs], *argument),
        projections=(*[projection for projection, _ in projected], *last),
        heads=count,
        layout=layout,
        scale=scale * heads[0].factor * heads[1].factor,
        dtype=product.dtype,
        mask=added,
        drops_weights=bool(probabilities.dropouts),
        output_dropout=_dropout_cell(result.dropouts),
    )


def _weighs(node: Node, softmax: Node) -> bool:
    return node.op == "MatMul" and view(node.inputs[0]).source is softmax


def _outputs(projection: Projection) -> int:
    return projection.shape[0 if projection.is_out_by_in else 1]


def _projection(node: Node, otherwise: str) -> tuple[Projection, View]:
    """Also what it projects."""
    product, bias = node, ()
    if node.op == "Add":
        terms = sorted(node.inputs, key=lambda term: view(term).source.op == "Weight")
        summed, added = map(view, terms)
        is_row = is_a_row(terms[1], node)
        _require(added.source.op == "Weight" and added.is_plain and is_row, otherwise)
        _require(summed.is_plain and summed.source.shape[-1:] == node.shape[-1:], otherwise)
        product, bias = summed.source, added.source.value
    _require(product.op == "MatMul" and len(product.inputs[1].shape) > 1, otherwise)
    x, matrix = product.inputs
    weight, (inputs, outputs) = view(matrix), matrix.shape[-2:]
    _require(weight.source.op == "Weight" and weight.factor == 1 and not weight.dropouts, otherwise)
    order = tuple(run for run in weight.order if run[1])  # `nn.MatMul` repeats it for the batch.
    is_out_by_in = order != in_order((inputs, outputs))
    shape = (outputs, inputs) if is_out_by_in else (inputs, outputs)
    _require(order == in_order(shape, (1, 0) if is_out_by_in else (0, 1)), otherwise)
    _require(math.prod(weight.source.shape) == inputs * outputs, otherwise)
    plan = Projection(weight.source.value, shape, is_out_by_in, bias, product.dtype, node.dtype)
    return plan, view(x)


def _scores(softmax: Node) -> tuple[Node, float, Any]:
    """The product of queries and keys, its factor, and what `_mask` takes."""
    otherwise = "its scores get more than a scale and one additive mask"
    outer = view(softmax.inputs[0])
    _require(outer.is_in_order and not outer.dropouts, otherwise)
    if outer.source.op == "MatMul":
        return outer.source, outer.factor, None
    _require(outer.source.op == "Add", otherwise)
    scaled, mask = sorted(outer.source.inputs, key=lambda term: view(term).source.op != "MatMul")
    inner = view(scaled)
    _require(inner.source.op == "MatMul" and inner.is_in_order and not inner.dropouts, otherwise)
    return inner.source, outer.factor * inner.factor, (mask, outer.factor, outer.source)


def _layout(shapes: list[Any], heads: list[View], context: View, softmax: Node) -> str:
    for layout, (b, h, s, d) in _AXES.items():
        wanted = map(in_order, shapes, [(b, h, s, d), (b, h, d, s), (b, h, s, d)])
        attended = [shapes[0][axis] for axis in (b, h, s, d)]
        joined = in_order(attended, ["BHSD".index(axis) for axis in layout])
        is_split = [head.order for head in heads] == list(wanted)
        is_paired = shapes[1] == shapes[2] and shapes[0][b] == shapes[1][b]
        is_over_keys = softmax.shape[-2:] == (shapes[0][s], shapes[1][s])
        if is_split and is_paired and is_over_keys and context.order == joined:
            return layout
    raise Mismatch("it splits or joins its heads in another way")


def _mask(scores: tuple[int, ...], node: Node, outer: float, total: Node) -> tuple[Any, Mask]:
    otherwise = "what it adds to the scores is not one of its arguments"
    _require(total.shape == scores, "it adds its mask to reshaped scores")
    _require(not any(part.op == "Weight" for part in needed_by(node)), otherwise)
    whole = inner = view(node)
    offset = 0.0
    if whole.source.op == "Add":  # As in `(1 - mask) * -10000`.
        term, constant = sorted(whole.source.inputs, key=lambda term: number(term) is not None)
        _require(number(constant) is not None and whole.source.dtype in FLOATS, otherwise)
        inner, offset, outer = view(term), number(constant) or 0.0, outer * whole.factor
    _require(inner.source.op == "Argument" and not whole.dropouts + inner.dropouts, otherwise)
    _require(whole.is_in_order and inner.is_in_order, "it repeats or transposes its mask")
    axes = () if node.shape == inner.source.shape else _placed(inner.source.shape, node.shape)
    return (inner.source.value,), Mask(axes, inner.factor, offset, outer, total.dtype)


def _placed(shape: tuple[int, ...], within: tuple[int, ...]) -> tuple[int, ...]:
    """Which of four axes holds each axis of `shape`, where the others have the size 1."""
    left, axes = list(shape), []
    for axis, size in enumerate((1,) * (4 - len(within)) + within):
        if left[:1] == [size]:
            axes.append(axis)
            left.pop(0)
    _require(not left, "it reshapes its mask")
    return tuple(axes)


def _dropout_cell(dropouts: tuple[Node, ...]) -> Path:
    """A scope is like "Default/child-Dropout/Dropout-op0"."""
    if not dropouts:
        return ()
    cells = [step.rpartition("-") for step in dropouts[0].scope.split("/")[1:-1]]
    is_a_cell = len(dropouts) == 1 and cells and cells[-1][2] == "Dropout"
    _require(is_a_cell, "the dropout of its result is no nn.Dropout")
    return tuple(int(name) if name.isdigit() else name for name, _, _ in cells)
