"""Runs the plans on the fused ops. A graph gets each as a plain tuple, without its operands."""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import Tensor

from mindspore_fused import ops
from mindspore_fused._runtime.between_kernels import reshape
from mindspore_fused.ops._precision import cast, scalar_as

_times = ms.ops.MatMul()


def _widened(x: Tensor, dtype: Any) -> Tensor:
    return x if x.dtype == dtype else cast(x, ms.float32)


def gelu(x: Tensor, approximate: str, dtype: Any) -> Tensor:
    return cast(ops.gelu(_widened(x, dtype), approximate=approximate), dtype)


def _row(weight: Tensor | None) -> Tensor | None:
    return weight if weight is None or weight.ndim == 1 else weight.reshape(-1)


def layer_norm(x: Tensor, weight: Any, bias: Any, eps: float, dtype: Any) -> Tensor:
    out = ops.layer_norm(_widened(x, dtype), x.shape[-1:], _row(weight), _row(bias), eps)
    return cast(out, dtype)


def rms_norm(x: Tensor, weight: Any, eps: float, dtype: Any) -> Tensor:
    gamma = ms.ops.ones(x.shape[-1:], ms.float32) if weight is None else _row(weight)
    return cast(ops.rms_norm(_widened(x, dtype), gamma, eps)[0], dtype)


def cross_entropy(logits: Tensor, target: Tensor, plan: tuple[Any, ...], dtype: Any) -> Tensor:
    one_hot, reduction = plan
    logits, classes = _widened(logits, dtype), logits.shape[1]
    if one_hot != (1, 0):
        if one_hot:
            on, off = [scalar_as(value, ms.float32) for value in one_hot]
            target = ms.ops.one_hot(target, classes, on, off)
        return cast(
            ops.cross_entropy(logits, cast(target, logits.dtype), None, -100, reduction), dtype
        )
    # A label that is no class has a loss of 0 there, and still counts in the mean.
    is_class = ms.ops.logical_and(target >= 0, target < classes)
    labels = ms.ops.select(is_class, target, ms.ops.zeros_like(target) - 1)
    losses = ops.cross_entropy(logits, labels, None, -1, "none")
    if reduction != "none":
        losses = cast(losses, ms.float32)
        losses = losses.mean() if reduction == "mean" else losses.sum()
    return cast(losses, dtype)


def _project(
    rows: Tensor, weights: tuple[Any, Any], projection: tuple[Any, ...], compute_dtype: Any
) -> Tensor:
    _, shape, is_out_by_in, _, product_dtype, sum_dtype = projection
    weight, bias = weights
    matrix = cast(weight if weight.shape == shape else weight.reshape(shape), product_dtype)
    rows = cast(rows, product_dtype)
    if not is_out_by_in:
        product = _times(rows, matrix)
    elif bias is not None and sum_dtype == product_dtype:
        return ops.dense(rows, matrix, _row(bias), compute_dtype=compute_dtype)
    else:
        product = ops.dense(rows, matrix, compute_dtype=compute_dtype)
    return product if bias is None else cast(product, sum_dtype) + cast(_row(bias), sum_dtype)


def _bias(mask: Tensor, plan: tuple[Any, ...]) -> Tensor:
    axes, factor, offset, outer_factor, dtype = plan
    bias = cast(mask, dtype)
    for axis in range(4 if axes else 0):
        bias = bias if axis in axes else bias.expand_dims(axis)
    bias = bias if factor == 1 else bias * factor
    bias = bias if offset == 0 else bias + offset
    return bias if outer_factor == 1 else bias * outer_factor


def attention(
    inputs: list[Tensor], weights: list[Any], plan: tuple[Any, ...], dtype: Any, compute_dtype: Any
) -> Tensor:
    projections, heads, layout, scale, inner_dtype, mask, _, _ = plan
    split = []
    for i in range(3):
        x = inputs[i]
        rows = _project(reshape(x, (-1, x.shape[2])), weights[i], projections[i], compute_dtype)
        shape = (x.shape[0], x.shape[1], heads, rows.shape[1] // heads)
        split.append(reshape(cast(rows, inner_dtype), shape))
    q, k, v = split
    bias = _bias(inputs[3], mask) if mask else None
    out = ops.attention(
        q, k, v, None, bias, scale=scale, layout=layout, compute_dtype=compute_dtype
    )
    rows = reshape(out, (-1, heads * q.shape[3]))
    if len(projections) > 3:
        rows = _project(rows, weights[3], projections[3], compute_dtype)
    return reshape(cast(rows, dtype), (q.shape[0], q.shape[1], rows.shape[1]))
