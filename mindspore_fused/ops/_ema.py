"""An exponential moving average of many tensors, in one op."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from mindspore import Parameter, Tensor, ops

from mindspore_fused._catalog.ema import EMA_UPDATE
from mindspore_fused._runtime import (
    OWN_MEMORY,
    Choice,
    Kernel,
    addresses,
    choose,
    dispatch_lists,
    is_eager,
    leaf_for_rewriting,
    staged,
    without_amp,
)
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._copy import copy_one
from mindspore_fused.ops._precision import (
    SHARE,
    assign,
    cast,
    compute_dtype,
    is_empty,
    nan_outside,
    scalar_as,
    settings_dtype,
)

_KERNEL = Kernel(EMA_UPDATE)


@leaf_for_rewriting
def ema_update(
    shadows: Sequence[Parameter], params: Sequence[Tensor], decay: float | Tensor
) -> None:
    """In place: `shadow += (1 - decay) * (param - shadow)`. Integer tensors are copied."""
    constant = _rate(decay)
    op = _plan(shadows, params)
    _require_own_memory(shadows, params)
    if constant is None:
        constant = without_amp(_complement, decay, settings_dtype(op, shadows, params))
    dispatch_lists(op, _fallback, (), (shadows, params), (constant,))


def average(shadows: Sequence[Parameter], params: Sequence[Tensor], rate: float | Tensor) -> None:
    """`ema_update` by `rate = 1 - decay`, which float32 holds far better than a decay near 1.

    A rate of 1 copies exactly, and 0 touches nothing. A Tensor must be float32.
    """
    dispatch_lists(_plan(shadows, params), _fallback, (), (shadows, params), (rate,))


@staged
def _rate(decay: Any) -> float | None:
    constant = check.scalar("decay", decay, check.share)
    return None if constant is None else 1 - constant


def _complement(decay: Tensor, dtype: Any) -> Tensor:
    return cast(1 - cast(decay, compute_dtype(decay)), dtype)


@staged
def _plan(shadows: Any, params: Any) -> Choice:
    check.require_pairs("shadows", shadows, "params", params)
    return choose(_KERNEL.for_lists_of(len(shadows)), (*shadows, *params))


@staged
def _require_own_memory(shadows: Any, params: Any) -> None:
    if is_eager() and (i := first_one_with_its_source(shadows, params)) is not None:
        raise ValueError(
            f"shadows[{i}] shares memory with params[{i}], so it could never lag behind. "
            f"Both may have been loaded from one dict. {OWN_MEMORY}"
        )


def first_one_with_its_source(shadows: Sequence[Parameter], params: Sequence[Tensor]) -> int | None:
    """The first shadow that is another name for a trained Parameter, if any.

    Two models may well share one Parameter, or the memory of a frozen one.
    """
    for i, (own, theirs) in enumerate(zip(addresses(shadows), addresses(params))):
        is_shared = own == theirs != 0 and shadows[i] is not params[i] and shadows[i].size > 0
        if is_shared and getattr(params[i], "requires_grad", False):
            return i
    return None


_for_each = ops.HyperMap()


def _fallback(shadows: Sequence[Parameter], params: Sequence[Tensor], rate: float | Tensor) -> None:
    if len(shadows) > 0:
        _for_each(partial(_average_one, nan_outside(SHARE, rate)), tuple(shadows), tuple(params))


def _average_one(rate: float | Tensor, shadow: Parameter, param: Tensor) -> bool:
    if is_empty(shadow):
        return True
    if shadow.dtype in check.INTEGERS:
        return copy_one(rate, shadow, param)
    dtype = compute_dtype(shadow, param)
    share = scalar_as(rate, dtype)
    old, new = cast(shadow, dtype), cast(param, dtype)
    # The two ends are exact, whatever the other side holds, and a constant infinity stays.
    mixed = ops.select(ops.logical_or(share == 0, old == new), old, old + share * (new - old))
    assign(shadow, ops.select(share == 1, new, mixed))
    return True
