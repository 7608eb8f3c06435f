"""Linear cross-entropy on MindSpore's product, a chunk of rows at a time.

It is also what a GPU or an NPU runs, with our kernels for each chunk's softmax where it has them.
"""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from mindspore_fused._runtime import Choice, dispatch, is_constant, no_gradient, staged, with_bprop
from mindspore_fused.ops._cross_entropy import cross_entropy, logits_gradient
from mindspore_fused.ops._cross_entropy_fallback import ignored_rows, reduced
from mindspore_fused.ops._dense_fallback import as_rows, product_dtype
from mindspore_fused.ops._precision import cast, compute_dtype, is_empty
from mindspore_fused.ops._slices import rows_between

CHUNK_LOGITS = 6 << 20  # 25 MB, of which a chunk's ops hold several at once.
_USUAL_ROWS, _USUAL_CLASSES = 4096, 32768  # For the sizes that a graph does not know.

_times, _times_transposed = ops.MatMul(), ops.MatMul(transpose_b=True)
_transposed_times, _sum = ops.MatMul(transpose_a=True), ops.ReduceSum()
_bias_add = ops.BiasAdd()


@staged
def _chunks(x: Any, weight: Any) -> tuple[int, bool]:
    """How many, and whether the count of rows is known, so that none of them is empty."""
    rows = x.shape[0] if x.shape[0] > 0 else _USUAL_ROWS
    classes = weight.shape[0] if weight.shape[0] > 0 else _USUAL_CLASSES
    height = max(CHUNK_LOGITS // classes, 1)
    return -(-rows // height), x.shape[0] > 0


def _chunk(rows: Tensor, i: int, count: int, after: tuple[Any, ...]) -> Tensor:
    """It waits for the results of the chunk before, or a graph would start all chunks at once."""
    if count == 1:
        return rows
    part = rows_between(rows, rows.shape[0] * i // count, rows.shape[0] * (i + 1) // count)
    return ops.depend(part, after) if after else part


def _logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = cast(_times_transposed(x, weight), compute_dtype(x))
    return product if bias is None else _bias_add(product, bias)


def _forward(
    x: Tensor, weight: Tensor, labels: Tensor, bias: Any, ignored: int, smoothing: float, count: int
) -> Tensor:
    losses: tuple[Tensor, ...] = ()
    for i in range(count):
        rows, own = _chunk(x, i, count, losses[-1:]), _chunk(labels, i, count, losses[-1:])
        losses += (
            cross_entropy(_logits(rows, weight, bias), own, None, ignored, "none", smoothing),
        )
    return ops.concat(losses)


def _bprop(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Any,
    ignored: int,
    smoothing: float,
    count: int,
    out: Tensor,
    dout: Tensor,
) -> Any:
    dx: tuple[Tensor, ...] = ()
    dweight, dbias = None, None
    done: tuple[Any, ...] = (out,)
    for i in range(count):
        rows, own = _chunk(x, i, count, done), _chunk(labels, i, count, done)
        dlosses = _chunk(dout, i, count, done)
        dz = logits_gradient(_logits(rows, weight, bias), own, ignored, smoothing, dlosses)
        done = ()
        if bias is not None:
            dbias = _added(dbias, _sum(dz, 0))
            done += (dbias,)
        dz = cast(dz, x.dtype)
        if not is_constant(weight):
            dweight = _added(dweight, cast(_transposed_times(dz, rows), dout.dtype))
            done += (dweight,)
        dx += (_times(dz, weight),)
        done += (dx[-1],)
    dweight = None if dweight is None else cast(dweight, weight.dtype)
    return ops.concat(dx), dweight, no_gradient(labels), dbias, None, None, None


@staged
def _in_chunks() -> Choice:
    """Autograd would keep every chunk."""
    return with_bprop(_forward, _bprop)


def _added(so_far: Tensor | None, part: Tensor) -> Tensor:
    return part if so_far is None else so_far + part


def _losses(
    input: Tensor, weight: Tensor, target: Tensor, bias: Any, ignore_index: int, smoothing: float
) -> Tensor:
    """Flat, and in float32 at least."""
    dtype, wide = product_dtype(input, weight, bias, 0), compute_dtype(input, weight, bias)
    if is_empty(target):
        return ops.zeros((0,), wide)
    labels, bias = target.reshape(-1), None if bias is None else cast(bias, wide)
    rows = labels.shape[0]
    if is_empty(weight):  # MindSpore's product refuses a sum of nothing.
        x, weight = ops.zeros((rows, 1), dtype), ops.zeros((weight.shape[0], 1), dtype)
    else:
        x, weight = as_rows(cast(input, dtype)), cast(weight, dtype)
    count, is_sized = _chunks(x, weight)
    op, settings = _in_chunks(), (ignore_index, smoothing, count)
    if is_sized:
        return dispatch(op, _forward, x, weight, labels, bias, *settings)
    # A spare row for each chunk, whose loss is dropped.
    x = ops.concat((x, ops.zeros((count, x.shape[1]), dtype)))
    labels = ops.concat((labels, ops.zeros((count,), labels.dtype)))
    return dispatch(op, _forward, x, weight, labels, bias, *settings)[:rows]


def losses_fallback(
    input: Tensor, weight: Tensor, target: Tensor, bias: Any, ignore_index: int, smoothing: float
) -> tuple[Tensor]:
    if is_empty(target):
        return (ops.zeros(target.shape, input.dtype),)
    losses = _losses(input, weight, target, bias, ignore_index, smoothing)
    return (cast(losses.reshape(target.shape), input.dtype),)


def reduced_fallback(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Any,
    ignore_index: int,
    smoothing: float,
    is_mean: int,
) -> tuple[Tensor]:
    losses = _losses(input, weight, target, bias, ignore_index, smoothing)
    counts = (
        losses if is_empty(target) else 1 - cast(ignored_rows(target, ignore_index), ms.float32)
    )
    return (cast(reduced(losses, counts, is_mean), input.dtype),)
