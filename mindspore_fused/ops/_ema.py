"""An exponential moving average of many tensors, in one op."""

from __future__ import annotations

import warnings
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
    shared = _shared(shadows, params)
    if constant is None:
        constant = without_amp(_complement, decay, settings_dtype(op, shadows, params))
    dispatch_lists(op, fallback_average, (), (shadows, params), (constant,))
    if shared:  # The update has left these as they were, and `explain` does not come this far.
        _set_apart(shadows, shared)


def average(shadows: Sequence[Parameter], params: Sequence[Tensor], rate: float | Tensor) -> None:
    """`ema_update` by `rate = 1 - decay`, which float32 holds far better than a decay near 1.

    A rate of 1 copies exactly, and 0 touches nothing. A Tensor must be float32.
    """
    dispatch_lists(_plan(shadows, params), fallback_average, (), (shadows, params), (rate,))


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
def _shared(shadows: Any, params: Any) -> tuple[int, ...]:
    """Two models that are loaded from one dict share its memory, so neither can lag behind."""
    shared = one_with_their_sources(shadows, params) if is_eager() else []
    if shared and len(shared) == sum(map(_is_trained, params)):
        raise ValueError(
            f"{_sharing(shared[0])}, as all do, so there is nothing to average. {OWN_MEMORY}"
        )
    return tuple(shared)


def _sharing(index: int) -> str:
    return f"shadows[{index}] shares memory with params[{index}]"


@staged
def _set_apart(shadows: Any, shared: Sequence[int]) -> None:
    # The shared part may be in no optimizer, and then the call is sound.
    warnings.warn(
        f"{_sharing(shared[0])}, as {len(shared)} do in all. They get memory of their own now, "
        "which code that is already under ms.jit does not see. Copy after loading: "
        "p.set_data(p.copy())",
        stacklevel=4,
    )
    for i in shared:
        shadows[i].set_data(without_amp(shadows[i].copy))


def one_with_their_sources(shadows: Sequence[Parameter], params: Sequence[Tensor]) -> list[int]:
    """The shadows that are another name for a trained Parameter.

    Two models may well share one Parameter, or the memory of a frozen one.
    """
    pairs = enumerate(zip(addresses(shadows), addresses(params)))
    same = [i for i, (own, theirs) in pairs if own == theirs != 0]
    return [i for i in same if shadows[i] is not params[i] and _is_trained(params[i])]


def _is_trained(tensor: Tensor) -> bool:
    return tensor.size > 0 and getattr(tensor, "requires_grad", False)


_for_each = ops.HyperMap()


def fallback_average(
    shadows: Sequence[Parameter], params: Sequence[Tensor], rate: float | Tensor
) -> None:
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
