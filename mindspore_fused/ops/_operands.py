"""Two operands of one shape, such as an input and its residual."""

from __future__ import annotations

from mindspore import Tensor, ops

from mindspore_fused._runtime import without_amp
from mindspore_fused.ops._precision import cast, compute_dtype


def in_one_dtype(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """They may differ under eager amp, which casts only inside an op."""
    if first.dtype == second.dtype:
        return first, second
    dtype = compute_dtype(first, second)
    return without_amp(cast, first, dtype), without_amp(cast, second, dtype)


def rounded_sum(input: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """For a fallback: the sum as it is stored, both in the dtype to compute in and in its own."""
    dtype = compute_dtype(input)
    wide = cast(input, dtype) + cast(residual, dtype)
    total = cast(wide, input.dtype)
    if input.dtype != dtype:
        # The two gradients meet in float32: on CPU MindSpore cannot add up bfloat16 ones.
        wide = wide + ops.stop_gradient(cast(total, dtype) - wide)
    return wide, total
