"""The cross-entropy of rows of logits. csrc/core/cross_entropy_rule.h has the formulas."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from mindspore_fused._catalog._meaning import Array, Backward, sum_to
from mindspore_fused._catalog._op import Case, Cases, Op, passes_over_memory
from mindspore_fused._catalog._sample import Sample, Samples
from mindspore_fused._catalog._signature import (
    Float,
    Float32,
    Index,
    Integer,
    Like,
    Maybe,
    Scalar,
    Shape,
    Signature,
)

REDUCTIONS = ("mean", "sum", "none")
SUMMARY = ("max", "gain", "loss", "share")  # Of a row, as in csrc/core/cross_entropy_rule.h.


class Rows:
    """Logits with their classes along the last axis, and their targets."""

    def __init__(
        self, x: Array, target: Array, weight: Array, ignore_index: int, label_smoothing: float
    ) -> None:
        x, classes = x.astype(np.float64), x.shape[-1]
        self.has_labels = target.ndim < x.ndim
        self.is_kept = target != ignore_index if self.has_labels else np.ones(x.shape[:-1], bool)
        self.target = np.arange(classes) == target[..., None] if self.has_labels else target
        self.target = self.target * self.is_kept[..., None].astype(np.float64)
        self.weight = np.ones(classes) if weight is None else weight
        self.smoothed = (1 - label_smoothing) * self.target + label_smoothing / classes
        self.mass = self.smoothed * self.weight * self.is_kept[..., None]
        self.max = x.max(-1, keepdims=True)
        self.sum = np.exp(x - self.max).sum(-1, keepdims=True)
        self.surprise = self.max - x + np.log(self.sum)
        self.losses = (self.mass * np.where(self.mass == 0, 0, self.surprise)).sum(-1)

    def shares(self, is_mean: bool) -> Array:
        """Of each row's loss in the result."""
        divisor = (self.target * self.weight if self.has_labels else self.is_kept).sum()
        return self.is_kept / (divisor if is_mean else 1)

    def gradient(self, dlosses: Array) -> Array:
        pull = self.mass.sum(-1, keepdims=True) * np.exp(-self.surprise)
        return dlosses[..., None] * (pull - self.mass)

    def outputs(self, is_mean: int | None) -> dict[str, Array]:
        """Of a forward kernel. One that does not reduce has no `is_mean`."""
        shares = self.shares(bool(is_mean))
        gain = self.mass.sum(-1) / self.sum[..., 0]
        summary = np.stack([self.max[..., 0] * self.is_kept, gain, self.losses, shares], -1)
        loss = self.losses if is_mean is None else (self.losses * shares).sum().reshape(1)
        return {"loss": loss, "summary": summary}


def cross_entropy(
    x: Array,
    target: Array,
    weight: Array | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> tuple[Array, Backward]:
    """Its gradients are those of `x` and `weight`."""
    rows = Rows(x, target, weight, ignore_index, label_smoothing)
    shares = rows.shares(reduction == "mean")
    loss = rows.losses if reduction == "none" else (rows.losses * shares).sum()

    def backward(dloss: Array) -> tuple[Array, ...]:
        dlosses = dloss * shares
        if weight is None:
            return rows.gradient(dlosses), None
        pulls = rows.smoothed * rows.surprise
        if reduction == "mean" and rows.has_labels:
            pulls = pulls - loss * rows.target
        return rows.gradient(dlosses), sum_to(dlosses[..., None] * pulls, weight)

    return loss, backward


def upstream(summary: Array, dloss: Array) -> Array:
    """The gradient of each row's loss, from a backward kernel's inputs."""
    return summary[..., SUMMARY.index("share")] * dloss


def _forward(input: Array, is_mean: int | None = None, **given: Any) -> dict[str, Array]:
    return Rows(input, **given).outputs(is_mean)


def _backward(input: Array, summary: Array, dloss: Array, **given: Any) -> dict[str, Array]:
    return {"dx": Rows(input, **given).gradient(upstream(summary, dloss))}


SETTINGS = {"ignore_index": Integer(), "label_smoothing": Scalar}
IS_MEAN = {"is_mean": Integer(0, 1)}
_SUMMARY = Float32(f"*rows {len(SUMMARY)}")
LOSSES = {"loss": Like("input", "*rows"), "summary": _SUMMARY}
REDUCED_LOSS = {"loss": Like("input", "1"), "summary": _SUMMARY}
UPSTREAM = {"summary": _SUMMARY, "dloss": Like("input", "*losses")}
_INPUTS = {
    "input": Float("*rows classes"),
    # Probabilities are floats instead, and have the axis of the classes too.
    "target": Index("*rows *probabilities", below="classes"),
    "weight": Maybe(Float("classes")),
    **SETTINGS,
}

CROSS_ENTROPY = Signature("CrossEntropy", _INPUTS, LOSSES, _forward)
REDUCED_CROSS_ENTROPY = Signature("ReducedCrossEntropy", _INPUTS | IS_MEAN, REDUCED_LOSS, _forward)
CROSS_ENTROPY_GRAD = Signature(
    "CrossEntropyGrad", _INPUTS | UPSTREAM, {"dx": Like("input")}, _backward
)


def with_ignored(labels: Array) -> Array:
    labels.flat[1::4] = -100
    return labels


def loss_sample(kernels: Any, rows: Shape, reduction: str, **given: Any) -> Sample:
    usual: dict[str, Any] = {"ignore_index": -100, "label_smoothing": 0.0}
    losses = rows if reduction == "none" else (1,)
    is_mean = int(reduction == "mean")
    return Sample(*kernels, rows=rows, losses=losses, is_mean=is_mean, **usual | given)


def _sample(shape: Shape, reduction: str = "mean", weight: Any = None, **given: Any) -> Sample:
    """Without class weights by default, for which PyTorch has no gradient."""
    kernels = CROSS_ENTROPY if reduction == "none" else REDUCED_CROSS_ENTROPY, CROSS_ENTROPY_GRAD
    sizes = {"classes": shape[-1], "probabilities": ()}
    return loss_sample(kernels, shape[:-1], reduction, weight=weight, **sizes, **given)


def _variants(rows: int, classes: int) -> list[Sample]:
    shape = rows, classes
    edits = {"target": with_ignored, "weight": lambda values: np.abs(values) + 0.5}
    wide = {"target": "int64", "weight": "float32"}
    soft = _sample(shape, "none", weight=True, label_smoothing=0.5, dtypes={"target": "float32"})
    soft = soft.but(probabilities=(classes,), edits={"target": lambda t: np.abs(t) / 1024})
    return [
        _sample(shape, "none", edits=edits),
        _sample(shape, "sum", label_smoothing=0.25, edits=edits),
        _sample(shape, weight=True, label_smoothing=0.25, dtypes=wide, edits=edits),
        soft,
        soft.but(REDUCED_CROSS_ENTROPY, CROSS_ENTROPY_GRAD, losses=(1,), is_mean=1, weight=None),
    ]


_EDGES = [(1, 1), (3, 7), (2, 2048), (3, 2049), (3, 16401), (600, 3)]
SAMPLES = Samples(
    variants=_variants(6, 777),
    edges=[
        *[_sample((0, 8), reduction) for reduction in ("none", "sum")],
        *[variant for shape in _EDGES for variant in _variants(*shape)],
    ],
    large=_variants(210, 10007)[::2],  # Their gradients go past the caches.
    # Its other rows have the label 0.
    huge=[_sample((2**15 + 1, 2**16), "none", ignore_index=0).but(losses=(1,))],
)


def labels(arange: Callable[[int], Any], rows: int, classes: int) -> Any:
    """The target of a case, which each framework makes for itself. The first label is 0."""
    return arange(rows) * 7919 % classes


def _meaning(x: Array, **options: Any) -> tuple[Array, Backward]:
    return cross_entropy(x, labels(np.arange, *x.shape), **options)


def _stock(ms: Any) -> Callable[..., Any]:
    def loss(x: Any) -> Any:
        target = labels(ms.ops.arange, x.shape[0], x.shape[1]).astype(ms.int32)
        return ms.ops.cross_entropy(x, target)

    return loss


def _pytorch(torch: Any) -> Callable[..., Any]:
    def loss(x: Any) -> Any:
        target = labels(lambda rows: torch.arange(rows, device=x.device), *x.shape)
        return torch.nn.functional.cross_entropy(x, target)

    return loss


_CASES = Cases(
    ranks=(2,),
    axes="ROWSxCLASSES",
    standard=[Case((512, 50257)), Case((256, 1000))],
    quick=[Case((64, 8000))],
    on_gpu=[Case((4096, 50257))],
    # Unreduced, because a GPU cannot reshape a bfloat16 loss to 0-d.
    checks=[
        Case((37, 101), {"reduction": "none", "label_smoothing": 0.25}),
        Case((5, 8201), {"reduction": "none", "ignore_index": 0}),
    ],
)
OPS = [
    Op(
        "cross_entropy",
        _sample,
        _meaning,
        passes_over_memory(1, backward=2),
        _CASES,
        lambda shape: {"target": labels(np.arange, *shape)},
        _stock,
        _pytorch,
    )
]
