"""A dense layer on MindSpore's product. It is also what a GPU or an NPU runs."""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from mindspore_fused._runtime import has_bfloat16, is_on_cpu, staged
from mindspore_fused.ops._activations import GELU, GELU_TANH, activated
from mindspore_fused.ops._gelu import bias_gelu, gelu
from mindspore_fused.ops._precision import (
    cast,
    compute_dtype,
    has_rank,
    is_empty,
    rounded,
)

_times_transposed, _bias_add = ops.MatMul(transpose_b=True), ops.BiasAdd()


@staged
def product_dtype(input: Any, weight: Any, bias: Any, narrow: int) -> Any:
    """An accelerator's 16-bit product is faster, and adds up in float32 by itself."""
    wide = compute_dtype(input, weight, bias)
    has_product = not is_on_cpu() and (input.dtype != ms.bfloat16 or has_bfloat16())
    return input.dtype if has_product and not narrow and wide != ms.float64 else wide


def as_rows(x: Tensor) -> Tensor:
    """A matrix is left alone: past a reshape, MindSpore's eager second derivatives can be wrong."""
    return x if has_rank(x, 2) else x.reshape(-1, x.shape[-1])


def from_rows(rows: Tensor, model: Tensor) -> Tensor:
    """With the leading axes of `model`."""
    return rows if has_rank(model, 2) else rows.reshape(model.shape[:-1] + rows.shape[-1:])


def _product(input: Tensor, weight: Tensor, dtype: Any, narrow: int) -> Tensor:
    """With one row for each of the input's."""
    if is_empty(input) or is_empty(weight):
        return ops.zeros((_row_count(input), weight.shape[0]), dtype)
    x, w = as_rows(cast(input, dtype)), cast(weight, dtype)
    return _times_transposed(rounded(x), rounded(w)) if narrow else _times_transposed(x, w)


def _row_count(input: Tensor) -> int:
    count = 1
    for size in input.shape[:-1]:
        count *= size
    return count


def _with_bias(rows: Tensor, bias: Tensor | None) -> Tensor:
    return rows if bias is None or is_empty(rows) else _bias_add(rows, cast(bias, rows.dtype))


def _result(rows: Tensor, input: Tensor, weight: Tensor) -> Tensor:
    if is_empty(rows):
        return ops.zeros(input.shape[:-1] + weight.shape[:1], input.dtype)
    return cast(from_rows(rows, input), input.dtype)


def dense_fallback(input: Tensor, weight: Tensor, bias: Tensor | None, narrow: int) -> Tensor:
    rows = _product(input, weight, product_dtype(input, weight, bias, narrow), narrow)
    return _result(_with_bias(rows, bias), input, weight)


def activated_fallback(
    input: Tensor, weight: Tensor, bias: Tensor | None, activation: int, narrow: int
) -> tuple[Tensor]:
    rows = _product(input, weight, product_dtype(input, weight, bias, narrow), narrow)
    if is_empty(rows):
        y = rows
    elif activation not in (GELU, GELU_TANH):
        y = activated(_with_bias(rows, bias), activation)
    else:
        form = "tanh" if activation == GELU_TANH else "none"
        y = gelu(rows, form) if bias is None else bias_gelu(rows, bias, approximate=form)
    return (_result(y, input, weight),)
