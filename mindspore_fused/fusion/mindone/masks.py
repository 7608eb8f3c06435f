"""Turns the additive masks that mindone builds into what the attention kernels run fastest."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from mindspore import Tensor

from mindspore_fused._runtime import between_kernels, is_constant, staged
from mindspore_fused.fusion._known_attention import ADDITIVE_DTYPES

_BLOCKED = -6e4  # mindone blocks with the least float16 or less, whose exponential is 0.


@staged
def is_additive(mask: Any) -> bool:
    return mask is None or (len(mask.shape) == 4 and mask.dtype in ADDITIVE_DTYPES)


def bias_and_causal(mask: Tensor | None, queries: int, keys: int) -> tuple[Any, Any]:
    """`bias` and `causal` for `ops.attention`. `mask` may have spare columns."""
    if mask is None:
        return None, False
    if _can_read(mask):
        return _read_once(mask, queries, keys)
    return mask if mask.shape[3] <= keys else mask[:, :, :, :keys], False


@staged
def _can_read(mask: Any) -> bool:
    return between_kernels.stays_here(mask) and is_constant(mask)


class _Pass(threading.local):
    readings: dict[tuple[int, int, int], tuple[Tensor, Any]] | None = None


_pass = _Pass()


@contextmanager
def one_pass() -> Iterator[None]:
    """Inside, the layers share their reading of a mask. Between passes a user may change it."""
    outer, _pass.readings = _pass.readings, {}
    try:
        yield
    finally:
        _pass.readings = outer


def _read_once(mask: Tensor, queries: int, keys: int) -> Any:
    readings = {} if _pass.readings is None else _pass.readings
    key = (id(mask), queries, keys)
    if key not in readings:
        readings[key] = mask, _read(mask, queries, keys)  # Held, so that its id stays its own.
    return readings[key][1]


def _read(mask: Tensor, queries: int, keys: int) -> tuple[Any, Any]:
    """One pass over the mask, so that the kernel can skip half of its tiles."""
    values = mask.asnumpy()[..., :keys]
    causal: bool | str = False
    seen: Any = True
    if 1 < queries <= keys and values.shape[2:] == (queries, keys):
        triangle = np.tri(queries, keys, keys - queries, bool)
        is_open = values > _BLOCKED
        # A query with no open key spreads over the blocked ones, later ones too.
        if not (is_open & ~triangle).any() and (values > _BLOCKED / 2).any(-1).all():
            seen, causal = triangle, "bottom_right"
    if not values.any(where=seen):
        return None, causal
    is_as_it_lies = values.shape == mask.shape and mask.is_contiguous()
    return mask if is_as_it_lies else Tensor(np.ascontiguousarray(values)), causal
