"""`add_noise` on MindSpore's generators, which take no key or counter.

A primitive without seeds is seeded by the system. MindSpore's functions would follow `ms.set_seed`,
and so draw the same noise again after a resume, and on every worker.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor, ops

from mindspore_fused._runtime import is_on_cpu, shapes_of, staged
from mindspore_fused.ops._precision import AMOUNT, assign, is_empty, nan_outside, scalar_as
from mindspore_fused.ops._slices import row_of, rows_between

_for_each, _standard_normal = ops.HyperMap(), ops.StandardNormal()
_has_short_period = staged(is_on_cpu)


@staged
@cache
def _uniform_real() -> Any:
    """Made on first use, since MindSpore 2.10 logs that it is deprecated. Its heir needs an NPU."""
    return ops.UniformReal()


def _normals(size: int) -> Tensor:
    if not _has_short_period():
        return _standard_normal((size,))
    # On CPU StandardNormal repeats runs of millions within 4e8 values. UniformReal does not.
    uniform = _uniform_real()((2, size))
    radius = ops.sqrt(ops.log(row_of(uniform, 0) + 2.0**-33) * -2)
    return radius * ops.cos(row_of(uniform, 1) * (2 * math.pi))


def fallback_noise(
    sums: Sequence[Parameter],
    _key: Tensor,
    _counter: Tensor,
    deviation: float | Tensor,
    scale: float | Tensor,
) -> None:
    size, starts = _laid_end_to_end(sums)
    if size > 0:
        # One draw for all, because a graph can merge two draws of one shape.
        noise = _normals(size) * _amount(deviation)
        _for_each(partial(_add_part, noise, _amount(scale)), tuple(sums), starts)


@staged
def _laid_end_to_end(tensors: Any) -> tuple[int, tuple[int, ...]]:
    """Their size in all, and where each starts."""
    *starts, size = accumulate(map(math.prod, shapes_of(tensors)), initial=0)
    return size, tuple(starts)


def _amount(value: float | Tensor) -> Tensor:
    return scalar_as(nan_outside(AMOUNT, value), ms.float32)


def _add_part(noise: Tensor, scale: Tensor, total: Parameter, start: int) -> bool:
    if not is_empty(total):
        own = rows_between(noise, start, start + total.size).reshape(total.shape)
        assign(total, (total + own) * scale)
    return True
