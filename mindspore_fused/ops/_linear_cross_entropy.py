"""A dense layer and its cross-entropy, which never hold more than a chunk of the logits."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

import mindspore as ms
import numpy as np
from mindspore import Tensor

from mindspore_fused._catalog import linear_cross_entropy as declared
from mindspore_fused._runtime import (
    Bind,
    Choice,
    Kernel,
    Vendor,
    between_kernels,
    choose,
    dispatch,
    has_cpu_kernels,
    is_constant,
    is_differentiating,
    is_eager,
    is_on_cpu,
    is_tracing,
    leaf_for_rewriting,
    no_gradient,
    record,
    shape_check,
    staged,
)
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._linear_cross_entropy_fallback import losses_fallback, reduced_fallback
from mindspore_fused.ops._loss_checks import (
    LABELS,
    loss_settings,
    require_classes,
    require_labels_in_range,
    require_target,
)
from mindspore_fused.ops._precision import cast, has_rank


@leaf_for_rewriting
def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross-entropy of the logits `input @ weight.T + bias`, in the dtype of `input`.

    `input` is (..., inputs), `weight` is (classes, inputs), and `target` holds (...) labels.
    """
    op, settings = _plan(input, weight, target, bias, ignore_index, reduction, label_smoothing)
    check.require_last_axis("input", input.shape)
    _require_matrix(weight.shape)
    check.require_product(input.shape, weight.shape)
    require_classes("weight", weight.shape[0])
    check.require_shape("target", target.shape, input.shape[:-1])
    if bias is not None:
        check.require_shape("bias", bias.shape, weight.shape[:1])
    require_labels_in_range(target, weight.shape[0], settings[0])

    is_one_row = has_rank(input, 1)
    if is_one_row:
        input, target = between_kernels.reshape(input, (1, input.shape[0])), target.reshape(1)
    fallback = losses_fallback if reduction == "none" else reduced_fallback
    loss = dispatch(op, fallback, input, weight, target, bias, *settings)[0]
    return loss if reduction == "none" and not is_one_row else between_kernels.reshape(loss, ())


@staged
def _plan(
    input: Any,
    weight: Any,
    target: Any,
    bias: Any,
    ignore_index: Any,
    reduction: Any,
    label_smoothing: Any,
) -> tuple[Choice, tuple[Any, ...]]:
    check.require_float("input", input)
    check.require_float("weight", weight)
    check.require_optional_float("bias", bias)
    require_target(target, LABELS, "int32 or int64 labels")
    settings = loss_settings(ignore_index, reduction, label_smoothing)
    tensors = input, weight, target, bias
    kernel = _LOSSES if reduction == "none" else _REDUCED
    if not _is_recorded_on_cpu(tensors):
        return choose(kernel, tensors), settings
    bprop = kernel.bprop(partial(choose, tensors=tensors))  # type: ignore[arg-type]
    # Only float32 can be scaled afterwards: float16 would underflow before it met a loss scale.
    if kernel is _REDUCED and all(
        t is None or t.dtype == ms.float32 for t in (input, weight, bias)
    ):
        kernel = _FROZEN_AND_GRAD if is_constant(weight) else _AND_GRAD
    return partial(_recorded, choose(kernel, tensors), bprop), settings


@shape_check
def _require_matrix(weight: check.Shape) -> bool:
    if len(weight) != 2:
        raise ValueError(f"weight must be (classes, inputs), but has shape {weight}")
    return True


def _is_recorded_on_cpu(tensors: tuple[Any, ...]) -> bool:
    """Whether it is a direct call that a backward pass will follow. A graph cannot know."""
    is_direct = is_eager() and is_on_cpu() and has_cpu_kernels() and not is_tracing()
    if not (is_direct and is_differentiating()):
        return False
    given = [tensor for tensor in tensors if tensor is not None]
    is_float64 = any(tensor.dtype == ms.float64 for tensor in given)
    return not is_float64 and not all(map(is_constant, given))


def _recorded(op: Any, usual_bprop: Any, *inputs: Any) -> Any:
    """Autograd does not get the workspace, which it would keep.

    `op` may find the gradients early, with the loss, so that the logits are computed only once.
    """
    early: list[Tensor] = []

    def run(*args: Any) -> tuple[Tensor, Tensor]:
        loss, summary, *early[:], _workspace = op(*args)
        return loss, summary

    def bprop(*args: Any) -> Any:
        # They are scaled in place and so serve once. Autograd would take them for constants.
        if not early or is_differentiating():
            return usual_bprop(*args)
        bias, dloss = args[3], args[-1][0].asnumpy()
        dx, dbias, *dweight = [_scaled(gradient, dloss) for gradient in early]
        early.clear()
        dbias = None if bias is None else dbias
        return dx, dweight[0] if dweight else None, None, dbias, None, None, None

    return record(run, bprop, (True,) * (len(inputs) + 1), inputs)


def _scaled(gradient: Tensor, factor: np.ndarray) -> Tensor:
    if factor == 1:
        return gradient
    values = gradient.asnumpy()
    with np.errstate(all="ignore"):
        return Tensor.from_numpy(np.multiply(values, factor, out=values))


def _gradient(bind: Bind) -> Callable[..., Any]:
    grad, frozen_grad = bind(_GRAD), bind(_FROZEN_GRAD)

    def bprop(
        x: Tensor,
        weight: Tensor,
        target: Tensor,
        bias: Any,
        ignore_index: int,
        smoothing: float,
        out: Any,
        dout: Any,
    ) -> Any:
        is_frozen = is_constant(weight)
        inputs = x, weight, target, bias, ignore_index, smoothing, out[1], dout[0]
        found = frozen_grad(*inputs) if is_frozen else grad(*inputs)
        dbias = None if bias is None else cast(found[1], bias.dtype)
        return found[0], None if is_frozen else found[2], no_gradient(target), dbias, None, None

    return bprop


def _reduced_gradient(bind: Bind) -> Callable[..., Any]:
    of_losses = _gradient(bind)

    def bprop(
        x: Tensor,
        weight: Tensor,
        target: Tensor,
        bias: Any,
        ignore_index: int,
        smoothing: float,
        _is_mean: int,
        out: Any,
        dout: Any,
    ) -> Any:
        return (*of_losses(x, weight, target, bias, ignore_index, smoothing, out, dout), None)

    return bprop


_COMPOSED = "MindSpore's product in chunks, each followed by cross_entropy"
_LOSSES = Kernel(
    declared.LINEAR_CROSS_ENTROPY, _gradient, stand_in=Vendor(_COMPOSED, losses_fallback)
)
_REDUCED = Kernel(declared.REDUCED, _reduced_gradient, stand_in=Vendor(_COMPOSED, reduced_fallback))
_GRAD, _FROZEN_GRAD = Kernel(declared.GRAD), Kernel(declared.FROZEN_GRAD)
_AND_GRAD, _FROZEN_AND_GRAD = Kernel(declared.AND_GRAD), Kernel(declared.FROZEN_AND_GRAD)
