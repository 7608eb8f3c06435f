"""Cross-entropy in MindSpore's own ops, on a matrix of logits.

Stock's softmax corrupts the rows after one that is all -inf, so it is spelled out.
"""

from __future__ import annotations

import math
from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from mindspore_fused._catalog.cross_entropy import SUMMARY
from mindspore_fused._runtime import is_on_cpu, staged
from mindspore_fused.ops._precision import cast, compute_dtype, has_rank, is_empty, scalar_as, total

_LOSS, _SHARE = SUMMARY.index("loss"), SUMMARY.index("share")
_sum, _sum_kept = ops.ReduceSum(), ops.ReduceSum(keep_dims=True)
_max_kept, _one_hot = ops.ReduceMax(keep_dims=True), ops.OneHot()


@staged
def _broadcasts_by_index() -> bool:
    """MindSpore's CPU ops keep 16 bytes for each element that they broadcast, or divide."""
    return is_on_cpu()


def _across(values: Tensor, x: Tensor) -> Tensor:
    """For an op with `x`."""
    return ops.broadcast_to(values, x.shape) if _broadcasts_by_index() else values


def _zero_where(mask: Tensor, values: Tensor) -> Tensor:
    """Unlike a product, it also drops NaNs and infinities."""
    zero = scalar_as(0.0, values.dtype)
    # masked_fill takes less memory, but in MindSpore 2.7 its gradient is a float32 product.
    if has_rank(values, 1) or values.dtype == ms.float64:
        return ops.select(_across(mask, values), zero, values)
    return ops.masked_fill(values, _across(mask, values), zero)


def _column(values: Tensor) -> Tensor:
    return values.reshape(-1, 1)


def _shifted(x: Tensor) -> Tensor:
    return x - _across(ops.stop_gradient(_max_kept(x, 1)), x)


def _surprise(x: Tensor) -> Tensor:
    """-log(softmax(x))"""
    shifted = _shifted(x)
    return _across(ops.log(_sum_kept(ops.exp(shifted), 1)), x) - shifted


def _weighted(mass: Tensor, surprise: Tensor) -> Tensor:
    """A class without mass costs nothing, even at a logit of -inf."""
    is_impossible = surprise == scalar_as(math.inf, surprise.dtype)
    return mass * _zero_where(ops.logical_and(mass == 0, is_impossible), surprise)


def ignored_rows(target: Tensor, ignore_index: int) -> Tensor:
    return cast(target, ms.int64) == ignore_index


def _labels(target: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Labels that are safe to look up, and a factor that is NaN for one out of range and else 1."""
    is_class = ops.logical_and(target >= 0, target < x.shape[1])
    factor = ops.select(is_class, scalar_as(1.0, x.dtype), scalar_as(math.nan, x.dtype))
    return target * cast(is_class, target.dtype), factor


def _as_probabilities(labels: Tensor, x: Tensor, mass: float = 1.0) -> Tensor:
    return _one_hot(labels, x.shape[1], scalar_as(mass, x.dtype), scalar_as(0.0, x.dtype))


def _smoothed(probabilities: Tensor, smoothing: Any) -> Tensor:
    rate = scalar_as(smoothing, probabilities.dtype)
    return probabilities * (1 - rate) + rate / probabilities.shape[1]


def _losses(
    input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float
) -> tuple[Tensor, Tensor]:
    """Of each row: its loss, and what it adds to the divisor of a mean."""
    dtype = compute_dtype(input, target, weight)
    if is_empty(input):
        return ops.zeros((0,), dtype), ops.zeros((0,), dtype)
    x, weight = cast(input, dtype), None if weight is None else cast(weight, dtype)
    if has_rank(target, 2):
        mass = _smoothed(cast(target, dtype), smoothing)
        losses = _sum(_weighted(mass if weight is None else mass * weight, _surprise(x)), 1)
        return losses, ops.ones_like(losses)

    is_ignored = ignored_rows(target, ignore_index)
    labels, factor = _labels(target, x)
    surprise = _surprise(_zero_where(_column(is_ignored), x))
    counts = ops.ones_like(factor) if weight is None else ops.gather(weight, labels, 0)
    # gather_elements has no second derivative, and a graph's arange has a limit.
    wide = cast(labels, ms.int64)
    places = (ops.cumsum(ops.ones_like(wide), 0) - 1) * x.shape[1] + wide
    at_labels = ops.gather(surprise.reshape(-1), places, 0)
    losses = _weighted(counts * scalar_as(1 - smoothing, dtype), at_labels)
    if smoothing > 0:
        spread = _sum(surprise if weight is None else _weighted(weight, surprise), 1)
        losses = losses + spread * scalar_as(smoothing, dtype) / x.shape[1]
    losses = losses * ops.select(is_ignored, scalar_as(1.0, dtype), factor)
    return _zero_where(is_ignored, losses), _zero_where(is_ignored, counts)


def reduced(losses: Tensor, counts: Tensor, is_mean: int) -> Tensor:
    """With one axis, as from a kernel."""
    if is_empty(losses):
        return scalar_as(math.nan if is_mean else 0.0, losses.dtype).reshape(1)
    return (total(losses) / total(counts) if is_mean else total(losses)).reshape(1)


def losses_fallback(
    input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float
) -> tuple[Tensor]:
    if is_empty(input):
        return (ops.zeros((0,), input.dtype),)
    return (cast(_losses(input, target, weight, ignore_index, smoothing)[0], input.dtype),)


def reduced_fallback(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    is_mean: int,
) -> tuple[Tensor]:
    losses, counts = _losses(input, target, weight, ignore_index, smoothing)
    return (cast(reduced(losses, counts, is_mean), input.dtype),)


def gradient_fallback(
    x: Tensor, target: Tensor, ignore_index: int, smoothing: float, dlosses: Tensor
) -> Tensor:
    """Of float32 or float64 logits, for labels without weights."""
    labels, factor = _labels(target, x)
    dx = ops.exp(_shifted(x))
    dx = dx * _across(ops.reciprocal(_sum_kept(dx, 1)), x)
    if smoothing > 0:
        dx = dx - scalar_as(smoothing, x.dtype) / x.shape[1]
    dx = dx - _as_probabilities(labels, x, 1 - smoothing)
    dx = dx * _across(_column(dlosses * factor), x)
    return _zero_where(_column(ignored_rows(target, ignore_index)), dx)


# The backward kernel leaves out these two, which few callers want.


def _pulls(input: Tensor, summary: Tensor, dloss: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of each row's loss, and that of each class's mass."""
    shares = _column(summary[:, _SHARE])
    dlosses = _column(cast(dloss, ms.float32)) * shares
    return dlosses, dlosses * _surprise(_zero_where(shares == 0, cast(input, ms.float32)))


def probabilities_gradient(
    input: Tensor, target: Tensor, weight: Any, smoothing: Any, summary: Tensor, dloss: Tensor
) -> Tensor:
    if is_empty(input):
        return ops.zeros_like(target)
    dtarget = _pulls(input, summary, dloss)[1] * (1 - scalar_as(smoothing, ms.float32))
    return cast(dtarget if weight is None else dtarget * cast(weight, ms.float32), target.dtype)


def weight_gradient(
    input: Tensor,
    target: Tensor,
    weight: Tensor,
    smoothing: Any,
    is_mean: int,
    summary: Tensor,
    dloss: Tensor,
) -> Tensor:
    if is_empty(input):
        return ops.zeros_like(weight)
    dlosses, dmass = _pulls(input, summary, dloss)
    is_soft = has_rank(target, 2)
    given = (
        cast(target, ms.float32) if is_soft else _as_probabilities(_labels(target, dmass)[0], dmass)
    )
    mass = _smoothed(given, smoothing)
    dweight = mass * _zero_where(mass == 0, dmass)
    if is_mean and not is_soft:  # The weights of the labels are also the divisor.
        dweight = dweight - given * dlosses * total(summary[:, _LOSS] * summary[:, _SHARE])
    return cast(_sum(dweight, 0), weight.dtype)
