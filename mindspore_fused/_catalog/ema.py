"""shadow += (1 - decay) * (param - shadow), for many tensors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, Callable

import numpy as np

from mindspore_fused._catalog._meaning import Array
from mindspore_fused._catalog._op import Op, Size, list_cases, list_shapes, passes_over_memory
from mindspore_fused._catalog._sample import Sample, list_samples
from mindspore_fused._catalog._signature import Each, Float, Scalar, Signature, Updated, Workspace
from mindspore_fused._catalog.copy import MIXED_LIST, SOURCES, TARGETS


def ema(shadow: Array, param: Array, decay: float) -> Array:
    if decay == 1:
        return shadow
    if decay == 0 or shadow.dtype.kind != "f":
        return param
    return shadow + (1 - decay) * (param - shadow)


def _update(shadows: Sequence[Array], params: Sequence[Array], rate: float) -> dict[str, Array]:
    return {"shadows": [ema(*pair, 1 - rate) for pair in zip(shadows, params)]}


# The rate is 1 - decay. In the place of two floats, a pair may be two integer tensors of one dtype.
EMA_UPDATE = Signature(
    "EmaUpdate",
    {"shadows": Updated(Each(Float())), "params": Each(Float()), "rate": Scalar},
    {"workspace": Workspace},
    _update,
)


def _with_nans(values: Array) -> Array:
    """A formula would keep them, and only a plain copy does not."""
    return np.where(values > 0, np.nan, values) if values.dtype.kind == "f" else values


_AVERAGE = Sample(
    EMA_UPDATE, shapes=MIXED_LIST, dtypes={"shadows": TARGETS, "params": SOURCES}, rate=0.25
)
SAMPLES = list_samples(
    _AVERAGE,
    _AVERAGE.but(rate=1.0, edits={"shadows": _with_nans}),
    _AVERAGE.but(rate=0.0, edits={"params": _with_nans}),
)

_DECAY = 0.75  # A step that is large enough for a check to see.


def _sample(shape: Size) -> Sample:
    return _AVERAGE.but(shapes=list_shapes(shape), dtypes={})


def _ema_update(shadows: Sequence[Array], params: Sequence[Array]) -> tuple[Any, Any]:
    return list(map(partial(ema, decay=_DECAY), shadows, params)), params


def _stock(ms: Any) -> Callable[..., Any]:
    for_each, assign = ms.ops.HyperMap(), ms.ops.assign

    def average(shadow: Any, param: Any) -> Any:
        return assign(shadow, shadow * _DECAY + param * (1 - _DECAY))

    def ema_update(shadows: Any, params: Any) -> Any:
        return for_each(average, shadows, params)

    return ema_update


def _pytorch(torch: Any) -> Callable[..., Any]:
    return lambda shadows, params: torch._foreach_lerp_(shadows, params, 1 - _DECAY)


OPS = [
    Op(
        "ema_update",
        _sample,
        _ema_update,
        passes_over_memory(3),
        list_cases(),
        lambda shape: {"decay": _DECAY},
        _stock,
        _pytorch,
    )
]
