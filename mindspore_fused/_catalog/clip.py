"""y = x * clip_norm / max(norm, clip_norm), for the global norm of many tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Callable

from mindspore_fused._catalog._meaning import Array
from mindspore_fused._catalog._op import Op, Size, list_cases, list_shapes, passes_over_memory
from mindspore_fused._catalog._sample import SMALL_LIST, Sample, list_samples
from mindspore_fused._catalog._signature import (
    Count,
    Each,
    Float,
    Like,
    Scalar,
    Signature,
    Workspace,
)
from mindspore_fused._catalog.global_norm import global_norm, pytorch_norm


def clip_by_global_norm(x: Sequence[Array], clip_norm: float = 1.0) -> list[Array]:
    factor = clip_norm / max(global_norm(x), clip_norm)
    return [t * factor for t in x]


CLIP = Signature(
    "ClipByGlobalNorm",
    {"count": Count, "x": Each(Float()), "clip_norm": Scalar},
    {"y": Each(Like("x")), "workspace": Workspace},
    lambda count, x, clip_norm: {"y": clip_by_global_norm(x, clip_norm)},
)

CLIP_BY_NORM = Signature(
    "ClipByNorm",
    {"count": Count, "x": Each(Float()), "norm": Scalar, "clip_norm": Scalar},
    CLIP.outputs,
    lambda count, x, norm, clip_norm: {"y": [t * clip_norm / max(norm, clip_norm) for t in x]},
)


def half_the_norm(sample: Sample) -> float:
    return math.sqrt(sum(map(math.prod, sample.given["shapes"]))) / 2


_CLIPPED = Sample(CLIP, shapes=SMALL_LIST, clip_norm=half_the_norm)
SAMPLES = list_samples(
    _CLIPPED,
    _CLIPPED.but(clip_norm=1000.0, dtypes={"x": ("float32", "")}),
    _CLIPPED.but(CLIP_BY_NORM, norm=5.0, clip_norm=2.0),
)


def _sample(shape: Size, clip_norm: float = 1.0) -> Sample:
    return Sample(CLIP, shapes=list_shapes(shape), clip_norm=clip_norm)


def _stock(ms: Any) -> Callable[..., Any]:
    return ms.ops.clip_by_global_norm


def _pytorch(torch: Any) -> Callable[..., Any]:
    norm = pytorch_norm(torch)
    return lambda x: torch._foreach_mul(x, 1 / max(norm(x).item(), 1))


OPS = [
    Op(
        "clip_by_global_norm",
        _sample,
        clip_by_global_norm,
        passes_over_memory(2),
        list_cases({"clip_norm": 1000.0}),
        stock=_stock,
        pytorch=_pytorch,
    )
]
