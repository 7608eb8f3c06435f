"""norm = sqrt(the sum of the squares of every element of every tensor)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import numpy as np

from mindspore_fused._catalog._meaning import Array
from mindspore_fused._catalog._op import Op, Size, list_cases, list_shapes, passes_over_memory
from mindspore_fused._catalog._sample import SMALL_LIST, Sample, list_samples
from mindspore_fused._catalog._signature import Count, Each, Float, Float32, Signature, Workspace


def global_norm(x: Sequence[Array]) -> Array:
    return np.sqrt(sum((t**2).sum() for t in x))


GLOBAL_NORM = Signature(
    "GlobalNorm",
    {"count": Count, "x": Each(Float())},
    {"norm": Float32("1"), "workspace": Workspace},
    lambda count, x: {"norm": [global_norm(x)]},
)

# In the second, each tensor is a large share of the norm.
SAMPLES = list_samples(
    Sample(GLOBAL_NORM, shapes=SMALL_LIST),
    Sample(GLOBAL_NORM, shapes=[(9,), (), (2, 3)], dtypes={"x": ("", "float32")}),
)


def _sample(shape: Size) -> Sample:
    return Sample(GLOBAL_NORM, shapes=list_shapes(shape))


def stock_norm(ms: Any) -> Callable[..., Any]:
    for_each, add_up, float32 = ms.ops.HyperMap(), ms.ops.AddN(), ms.float32

    def sum_of_squares(x: Any) -> Any:
        return x.astype(float32).square().sum()

    def global_norm(x: Any) -> Any:
        return add_up(for_each(sum_of_squares, x)).sqrt()

    return global_norm


def pytorch_norm(torch: Any) -> Callable[..., Any]:
    return lambda x: torch.linalg.vector_norm(torch.stack(torch._foreach_norm(x)).float())


OPS = [
    Op(
        "global_norm",
        _sample,
        global_norm,
        passes_over_memory(1),
        list_cases(),
        stock=stock_norm,
        pytorch=pytorch_norm,
    )
]
