"""Softmax cross-entropy."""

from __future__ import annotations

from typing import Any, Callable

from mindspore import Tensor, ops

from mindspore_fused._catalog import cross_entropy as declared
from mindspore_fused._runtime import (
    Bind,
    Choice,
    Kernel,
    between_kernels,
    choose,
    dispatch,
    is_constant,
    leaf_for_rewriting,
    no_gradient,
    shape_check,
    staged,
    without_amp,
)
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops import _cross_entropy_fallback as fallback
from mindspore_fused.ops._loss_checks import (
    LABELS,
    loss_settings,
    require_classes,
    require_labels_in_range,
    require_target,
)
from mindspore_fused.ops._precision import has_rank


@leaf_for_rewriting
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross-entropy of `softmax(input)` with `target`, in the dtype of `input`.

    `input` is (classes,), (batch, classes) or (batch, classes, ...). `target` holds int32 or int64
    labels without the axis of the classes, or probabilities with it. `weight` is (classes,).
    """
    op, settings, axis, has_labels = _plan(
        input, target, weight, ignore_index, reduction, label_smoothing
    )
    classes, rows = input.shape[axis], input.shape[:axis] + input.shape[axis + 1 :]
    require_classes("input", classes)
    if has_labels:
        _require_labels(target.shape, rows, (*rows[:axis], 1, *rows[axis:]))
    else:
        check.require_shape("target", target.shape, input.shape)
    if weight is not None:
        check.require_shape("weight", weight.shape, (classes,))
    require_labels_in_range(target, classes, settings[0])

    x = _as_matrix(input)
    if not has_labels:
        target = _as_matrix(target)
    elif not has_rank(target, 1):
        target = target.reshape(-1)
    if reduction != "none":
        loss = dispatch(op, fallback.reduced_fallback, x, target, weight, *settings)[0]
        return between_kernels.reshape(loss, ())
    losses = dispatch(op, fallback.losses_fallback, x, target, weight, *settings)[0]
    return losses if has_rank(input, 2) else losses.reshape(rows)


@staged
def _plan(
    input: Any, target: Any, weight: Any, ignore_index: Any, reduction: Any, label_smoothing: Any
) -> tuple[Choice, tuple[Any, ...], int, bool]:
    check.require_float("input", input)
    check.require_optional_float("weight", weight)
    require_target(target, LABELS + check.FLOATS, "int32 or int64 labels, or of probabilities")
    if input.shape in ((), (-2,)):
        raise ValueError("input must have at least one dimension, and a graph must know how many")
    settings = loss_settings(ignore_index, reduction, label_smoothing)
    op = choose(_LOSSES if reduction == "none" else _REDUCED, (input, target, weight))
    return op, settings, min(len(input.shape) - 1, 1), target.dtype in LABELS


@shape_check
def _require_labels(shape: check.Shape, rows: check.Shape, with_axis: check.Shape) -> bool:
    """As in stock, they may keep an axis of 1 for the classes."""
    if shape != (with_axis if len(shape) == len(with_axis) else rows):
        raise ValueError(f"target holds labels, so it must have shape {rows}, not {shape}")
    return True


def _as_matrix(x: Tensor) -> Tensor:
    """With the classes along the last axis."""
    if has_rank(x, 2):
        return x
    last = x if has_rank(x, 1) else without_amp(ops.movedim, x, 1, -1)
    return last.reshape(-1, last.shape[-1])


def logits_gradient(
    x: Tensor, labels: Tensor, ignore_index: int, smoothing: float, dlosses: Tensor
) -> Tensor:
    """Of an unreduced `cross_entropy`, for a bprop that has computed its logits again."""
    forward, backward = _plan_gradient(x, labels)
    if forward is None:
        return fallback.gradient_fallback(x, labels, ignore_index, smoothing, dlosses)
    inputs = x, labels, None, ignore_index, smoothing
    summary = dispatch(forward, fallback.losses_fallback, *inputs)[1]
    return dispatch(backward, fallback.gradient_fallback, *inputs, summary, dlosses)


@staged
def _plan_gradient(x: Any, labels: Any) -> tuple[Choice, Choice]:
    return choose(_LOSSES, (x, labels)), choose(_GRAD, (x, labels))


def _reduced_gradient(bind: Bind) -> Callable[..., Any]:
    grad = bind(_GRAD)

    def bprop(
        x: Tensor,
        target: Tensor,
        weight: Any,
        ignore_index: int,
        smoothing: float,
        is_mean: int,
        out: Any,
        dout: Any,
    ) -> Any:
        summary, dloss = out[1], dout[0]
        dx = grad(x, target, weight, ignore_index, smoothing, summary, dloss)
        if has_rank(target, 1) or is_constant(target):
            dtarget = no_gradient(target)
        else:
            dtarget = fallback.probabilities_gradient(x, target, weight, smoothing, summary, dloss)
        if weight is None or is_constant(weight):
            dweight = None
        else:
            dweight = fallback.weight_gradient(
                x, target, weight, smoothing, is_mean, summary, dloss
            )
        return dx, dtarget, dweight, None, None, None

    return bprop


def _gradient(bind: Bind) -> Callable[..., Any]:
    of_sum = _reduced_gradient(bind)

    def bprop(
        x: Tensor, target: Tensor, weight: Any, ignored: int, smoothing: float, out: Any, dout: Any
    ) -> Any:
        return of_sum(x, target, weight, ignored, smoothing, 0, out, dout)[:5]

    return bprop


# CANN's fused op is experimental in MindSpore, has no smoothing, and ignores no negative label.
_LOSSES = Kernel(declared.CROSS_ENTROPY, _gradient)
_REDUCED = Kernel(declared.REDUCED_CROSS_ENTROPY, _reduced_gradient)
_GRAD = Kernel(declared.CROSS_ENTROPY_GRAD)
