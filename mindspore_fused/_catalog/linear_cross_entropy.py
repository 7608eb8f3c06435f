"""The cross-entropy of the logits input @ weight.T + bias."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Callable

import numpy as np

from mindspore_fused._catalog._meaning import Array, Backward
from mindspore_fused._catalog._op import Case, Cases, Op, Work
from mindspore_fused._catalog._sample import Sample, Samples
from mindspore_fused._catalog._signature import (
    Float,
    Float32,
    Index,
    Like,
    Maybe,
    Shape,
    Signature,
    Workspace,
)
from mindspore_fused._catalog.cross_entropy import (
    IS_MEAN,
    LOSSES,
    REDUCED_LOSS,
    SETTINGS,
    UPSTREAM,
    Rows,
    cross_entropy,
    labels,
    loss_sample,
    upstream,
    with_ignored,
)
from mindspore_fused._catalog.dense import dense


def linear_cross_entropy(
    x: Array, weight: Array, target: Array, bias: Array | None = None, **options: Any
) -> tuple[Array, Backward]:
    logits, through_layer = dense(x, weight, bias)
    loss, through_loss = cross_entropy(logits, target, **options)
    return loss, lambda dloss: through_layer(through_loss(dloss)[0])


def _outputs(
    input: Array,
    weight: Array,
    bias: Array,
    is_mean: int | None = None,
    summary: Array = None,
    dloss: Array = None,
    **given: Any,
) -> dict[str, Array]:
    """Of any of the kernels."""
    logits, through_layer = dense(input.astype(np.float64), weight, bias)
    rows = Rows(logits, weight=None, **given)
    dlosses = rows.shares(bool(is_mean)) if dloss is None else upstream(summary, dloss)
    dx, dweight, dbias = through_layer(rows.gradient(dlosses))
    dbias = np.zeros(len(weight)) if bias is None else dbias
    return {**rows.outputs(is_mean), "dx": dx, "dbias": dbias, "dweight": dweight}


_INPUTS = {
    "input": Float("*rows inputs"),
    "weight": Float("classes inputs"),
    "target": Index("*rows", below="classes"),
    "bias": Maybe(Float("classes")),
    **SETTINGS,
}
_FROZEN = {"dx": Like("input"), "dbias": Float32("classes")}
_GRADIENTS = {**_FROZEN, "dweight": Like("weight")}


def _declared(name: str, inputs: Any, outputs: Any) -> Signature:
    return Signature(name, _INPUTS | inputs, {**outputs, "workspace": Workspace}, _outputs)


LINEAR_CROSS_ENTROPY = _declared("LinearCrossEntropy", {}, LOSSES)
REDUCED = _declared("ReducedLinearCrossEntropy", IS_MEAN, REDUCED_LOSS)
GRAD = _declared("LinearCrossEntropyGrad", UPSTREAM, _GRADIENTS)
FROZEN_GRAD = _declared("FrozenLinearCrossEntropyGrad", UPSTREAM, _FROZEN)
AND_GRAD = _declared("LinearCrossEntropyAndGrad", IS_MEAN, REDUCED_LOSS | _GRADIENTS)
FROZEN_AND_GRAD = _declared("FrozenLinearCrossEntropyAndGrad", IS_MEAN, REDUCED_LOSS | _FROZEN)


def _sample(shape: Shape, reduction: str = "mean", **given: Any) -> Sample:
    """`shape` is that of the input, and then the count of classes."""
    kernels = LINEAR_CROSS_ENTROPY if reduction == "none" else REDUCED, GRAD
    return loss_sample(kernels, shape[:-2], reduction, inputs=shape[-2], classes=shape[-1], **given)


def _variants(*shape: int) -> list[Sample]:
    reduced = REDUCED, GRAD, FROZEN_GRAD, AND_GRAD, FROZEN_AND_GRAD
    wide = {"weight": "float32", "bias": "float32", "target": "int64"}
    variants = [
        _sample(shape, "none", label_smoothing=0.25),
        _sample(shape, "none", bias=None),
        _sample(shape, "sum", bias=None, dtypes=wide).but(*reduced),
        _sample(shape, label_smoothing=0.25, dtypes=wide).but(*reduced),
    ]
    return [variant.but(edits={"target": with_ignored}) for variant in variants]


SAMPLES = Samples(
    variants=_variants(2, 7, 21, 70),
    edges=[
        *_variants(0, 8, 5)[:3],
        *[v for shape in ((3, 0, 5), (1, 1, 1), (3, 131, 2049)) for v in _variants(*shape)],
    ],
    large=_variants(300, 64, 3001)[::3],
    # Its other rows have the label 0.
    huge=[
        _sample((2**21 + 1024, 1024, 2), "sum", ignore_index=0, edits={"target": np.ones_like}),
    ],
)


def _meaning(x: Array, weight: Array, *bias: Array, **options: Any) -> tuple[Array, Backward]:
    options.pop("bias", None)
    return linear_cross_entropy(x, weight, labels(np.arange, len(x), len(weight)), *bias, **options)


def _work(
    shapes: Sequence[Shape], item_size: int, with_backward: bool, size: Shape, **_: Any
) -> Work:
    return 2 * (3 if with_backward else 1) * math.prod(size) / 1e9, "GFLOP"


def _stock(ms: Any, **_: None) -> Callable[..., Any]:
    multiply = ms.ops.MatMul(transpose_b=True)

    def loss(x: Any, weight: Any, bias: Any = None) -> Any:
        target = labels(ms.ops.arange, x.shape[0], weight.shape[0]).astype(ms.int32)
        logits = multiply(x, weight)
        return ms.ops.cross_entropy(logits if bias is None else logits + bias, target)

    return loss


def _pytorch(torch: Any, **_: None) -> Callable[..., Any]:
    def loss(x: Any, weight: Any, bias: Any = None) -> Any:
        functional, target = torch.nn.functional, labels(torch.arange, len(x), len(weight))
        return functional.cross_entropy(functional.linear(x, weight, bias), target)

    return loss


_CASES = Cases(
    ranks=(3,),
    axes="ROWSxINPUTSxCLASSES",
    standard=[Case((512, 576, 49152), {"bias": None})],
    quick=[Case((64, 64, 2000))],
    on_gpu=[],
    # Unreduced, so that eager and compiled calls launch the same kernels.
    checks=[
        Case((37, 3, 101), {"reduction": "none", "label_smoothing": 0.25}),
        Case((5, 4, 2100), {"reduction": "none", "bias": None, "ignore_index": 0}),
    ],
)
OPS = [
    Op(
        "linear_cross_entropy",
        _sample,
        _meaning,
        _work,
        _CASES,
        lambda shape: {"target": labels(np.arange, shape[0], shape[2])},
        _stock,
        _pytorch,
    )
]
