"""sum += grad * min(1, clip_norm / norm), for the global norm of many gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import numpy as np

from mindspore_fused._catalog._meaning import Array
from mindspore_fused._catalog._op import Op, Size, list_cases, list_shapes, passes_over_memory
from mindspore_fused._catalog._sample import SMALL_LIST, Sample, list_samples
from mindspore_fused._catalog._signature import (
    Count,
    Each,
    Float,
    Float32,
    Scalar,
    Signature,
    Updated,
    Workspace,
)
from mindspore_fused._catalog.clip import clip_by_global_norm, half_the_norm
from mindspore_fused._catalog.global_norm import global_norm, pytorch_norm, stock_norm


def accumulated(sums: Sequence[Array], grads: Sequence[Array], clip_norm: float) -> list[Array]:
    if not np.isfinite(global_norm(grads)):
        return list(sums)
    return [s + g for s, g in zip(sums, clip_by_global_norm(grads, clip_norm))]


CLIP_AND_ACCUMULATE = Signature(
    "ClipAndAccumulate",
    {"count": Count, "sums": Updated(Each(Float())), "grads": Each(Float()), "clip_norm": Scalar},
    {"norm": Float32("1"), "workspace": Workspace},
    lambda count, sums, grads, clip_norm: {
        "sums": accumulated(sums, grads, clip_norm),
        "norm": [global_norm(grads)],
    },
)

_CLIPPED = Sample(
    CLIP_AND_ACCUMULATE, shapes=SMALL_LIST, dtypes={"sums": "float32"}, clip_norm=half_the_norm
)
SAMPLES = list_samples(_CLIPPED, _CLIPPED.but(clip_norm=1000.0, dtypes={"grads": ("float32", "")}))

CLIP_NORM = 20.0  # It clips each check's gradients, and leaves enough of them to see.


def _sample(shape: Size) -> Sample:
    return Sample(CLIP_AND_ACCUMULATE, shapes=list_shapes(shape), clip_norm=CLIP_NORM)


def stock_accumulate(ms: Any) -> Callable[..., Any]:
    for_each, partial, norm = ms.ops.HyperMap(), ms.ops.Partial(), stock_norm(ms)
    assign_add, maximum = ms.ops.assign_add, ms.ops.maximum

    def add(factor: Any, total: Any, grad: Any) -> Any:
        return assign_add(total, (grad * factor).astype(total.dtype))

    def clip_and_accumulate(sums: Any, grads: Any) -> Any:
        return for_each(partial(add, CLIP_NORM / maximum(norm(grads), CLIP_NORM)), sums, grads)

    return clip_and_accumulate


def _pytorch(torch: Any) -> Callable[..., Any]:
    norm = pytorch_norm(torch)
    return lambda sums, grads: torch._foreach_add_(
        sums, grads, alpha=CLIP_NORM / max(norm(grads).item(), CLIP_NORM)
    )


OPS = [
    Op(
        "clip_and_accumulate",
        _sample,
        lambda sums, grads: (accumulated(sums, grads, CLIP_NORM), grads),
        passes_over_memory(3),
        list_cases(),
        lambda shape: {"clip_norm": CLIP_NORM},
        stock_accumulate,
        _pytorch,
    )
]
