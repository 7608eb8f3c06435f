"""Tells which Cells hold something worth fusing, and how their authors would fuse it by hand.

The names in a Cell's code say whether to read it. Its graph, if there is one, has the last word.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from mindspore import nn

from mindspore_fused.fusion._change import original_class
from mindspore_fused.fusion.reading.graph import Graph, Node
from mindspore_fused.fusion.reading.settings import Survey, is_library, module_of
from mindspore_fused.fusion.reading.views import number

ATTENTION, GELU, LAYER_NORM = "attention", "a GELU", "a LayerNorm"
RMS_NORM, NORMALISATION = "an RMSNorm", "a normalisation"
CROSS_ENTROPY = "a softmax cross-entropy"
_HIGH_RANK_ATTENTION = "attention over more than four axes"

BY_HAND = {
    ATTENTION: "msf.ops.attention(q, k, v, mask, bias, scale=scale)",
    _HIGH_RANK_ATTENTION: (
        "msf.ops.attention(q, k, v, mask, bias, scale=scale), with the leading axes reshaped to one"
    ),
    GELU: 'msf.ops.gelu(x), with approximate="tanh" for the tanh form',
    LAYER_NORM: "msf.ops.layer_norm(x, x.shape[-1:], weight, bias, eps)",
    NORMALISATION: "msf.ops.layer_norm(x, x.shape[-1:], weight, bias, eps), if it is a LayerNorm",
    RMS_NORM: "msf.ops.rms_norm(x, factor, eps)[0], for its own factor, such as 1 + weight",
    CROSS_ENTROPY: "msf.ops.cross_entropy(logits, labels), where labels may be probabilities",
}

_PRODUCT, _SUM = "matmul batchmatmul bmm baddbmm mm einsum", "sum reducesum"
_MEAN = "mean reducemean var std varmean stdmean moments"
_LOG_SOFTMAX = ["exp softmax logsoftmax logsumexp", "log logsoftmax logsumexp"]
# A Cell needs one word of each group. With the likely ones, it is reported even if unread.
_LIKELY = [
    (ATTENTION, ["softmax", _PRODUCT]),
    (GELU, ["erf erfc gelu"]),
    (GELU, ["tanh sigmoid exp", "cubic"]),
    (NORMALISATION, [_MEAN, "sqrt rsqrt std"]),
    (NORMALISATION, ["layernorm rmsnorm"]),
    (CROSS_ENTROPY, [*_LOG_SOFTMAX, "onehot"]),
    (CROSS_ENTROPY, [*_LOG_SOFTMAX, _PRODUCT, "equal eq eye"]),  # A contrastive loss.
]
_POSSIBLE = [
    (CROSS_ENTROPY, [*_LOG_SOFTMAX, _SUM]),
    (ATTENTION, ["exp", _SUM, _PRODUCT]),
    (NORMALISATION, [f"{_MEAN} {_SUM}", "sqrt rsqrt pow"]),
]
# The cube's coefficient in the tanh form: alone, and with the factors around it.
_CUBIC = (0.044715, 0.0356774, 0.0713548)


def words_of(cell: nn.Cell) -> set[str]:
    """What it calls itself, apart from its children."""
    if is_library(cell):
        return {original_class(cell).__name__.lower()} - {"gelu", "layernorm"}
    survey = Survey(cell, beyond=lambda _: True)
    words = survey.calls
    numbers = [c for c in survey.constants if isinstance(c, float)]
    if any(math.isclose(c, cubic, rel_tol=0.01) for c in numbers for cubic in _CUBIC):
        words.add("cubic")
    if "pow" in words and {0.5, -0.5} & set(numbers):
        words.add("sqrt")
    if any(module_of(value).startswith("mindspore_fused") for value in survey.values):
        words -= {"gelu", "layernorm", "rmsnorm"}  # It has been fused by hand.
    return words


def _named(table: list[Any], words: set[str]) -> set[str]:
    return {kind for kind, groups in table if all(words & set(group.split()) for group in groups)}


def likely(words: set[str]) -> set[str]:
    return _named(_LIKELY, words)


def possible(words: set[str]) -> set[str]:
    return _named(_LIKELY + _POSSIBLE, words)


def _before(node: Node, steps: int) -> Iterator[Node]:
    """What leads to it, not counting casts and reshapes, as far as the nearest products."""
    seen, level = {node}, [node]
    for _ in range(steps):
        level = [_unwrapped(x) for n in level if n is node or n.op != "MatMul" for x in n.inputs]
        level = [x for x in dict.fromkeys(level) if x not in seen]
        seen.update(level)
        yield from level


def _unwrapped(node: Node) -> Node:
    while node.op in ("Cast", "Reshape", "Transpose", "BroadcastTo", "TupleGetItem"):
        node = node.inputs[0]
    return node


def _follows(node: Node, steps: int, *ops: str) -> list[Node]:
    return [source for source in _before(node, steps) if source.op in ops]


def _is_root(node: Node) -> bool:
    return node.op in ("Sqrt", "Rsqrt") or (
        node.op == "Pow" and number(node.inputs[1]) in (0.5, -0.5)
    )


def _is_gelu(node: Node) -> bool:
    is_tanh_form = node.op in ("Tanh", "Sigmoid", "Exp") and bool(_follows(node, 5, "Pow", "Mul"))
    return is_tanh_form or node.op in ("Erf", "Erfc", "GeLU", "Gelu")


def _is_partial(reduction: Node) -> bool:
    axes = reduction.inputs[1].value
    return axes is not None and 0 < np.size(axes) < max(2, len(reduction.inputs[0].shape))


def _has_labels(product: Node) -> bool:
    """A contrastive loss compares its labels, or pairs the views of a sample by a fixed matrix."""
    is_fixed = any(len(node.shape) > 1 for node in _follows(product, 1, "Constant"))
    is_derived = _follows(product, 3, "OneHot") or _follows(product, 4, "Equal", "Eye")
    return bool(is_fixed or is_derived or _follows(product, 1, "Argument"))


def _is_log_of_softmax(log: Node) -> bool:
    """Or of its denominator. A softplus has no sum."""
    sources = {source.op for source in _before(log, 4)}
    return "Softmax" in sources or {"Exp", "ReduceSum"} <= sources


def _weighs_log_softmax(product: Node) -> bool:
    logs = list(filter(_is_log_of_softmax, _follows(product, 4, "Log")))
    return _has_labels(product) and bool(logs or _follows(product, 3, "LogSoftmax", "LogSumExp"))


def held_by(graph: Graph) -> dict[str, str]:
    """For each kind that words can suggest, what exactly the graph holds of it."""
    held = {}
    for node in graph.nodes:
        if node.op == "MatMul":
            if any(_follows(s, 8, "MatMul") for s in _follows(node, 4, "Softmax", "Exp")):
                held[ATTENTION] = _HIGH_RANK_ATTENTION if len(node.shape) > 4 else ATTENTION
        elif _is_gelu(node):
            held[GELU] = GELU
        elif node.op in ("LayerNorm", "Var", "Std", "ReduceStd", "RmsNorm"):
            held[NORMALISATION] = RMS_NORM if node.op == "RmsNorm" else LAYER_NORM
        elif _is_root(node):
            means = list(filter(_is_partial, _follows(node, 8, "ReduceMean", "ReduceSum")))
            if len(means) > 1:
                held[NORMALISATION] = LAYER_NORM
            elif means and means[0].op == "ReduceMean":
                held.setdefault(NORMALISATION, RMS_NORM)
        if node.op == "Mul" and _weighs_log_softmax(node):
            held[CROSS_ENTROPY] = CROSS_ENTROPY
    return held
