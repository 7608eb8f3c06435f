"""Gaussian noise on many tensors in place, in one op, for the private train step."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor, ops

from mindspore_fused._catalog.noise import ADD_NOISE
from mindspore_fused._runtime import Choice, Kernel, choose, dispatch_lists, staged
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._precision import AMOUNT, assign, is_empty, nan_outside, scalar_as, setting


def add_noise(
    sums: Sequence[Parameter],
    key: Tensor,
    counter: Tensor,
    deviation: float | Tensor,
    scale: float | Tensor,
) -> None:
    """In place: `sum = (sum + deviation * z) * scale`, for float32 sums and standard normal `z`.

    `key` is the seed and `counter` is (step, stream): two int32s each. A kernel's `z` is a function
    of those, of the tensor's index and of the element's. Ascend and the fallback ignore both, and
    draw other noise at each call.
    """
    op, own_deviation, own_scale = _plan(sums, key, counter, deviation, scale)
    settings = setting(own_deviation, deviation, ms.float32), setting(own_scale, scale, ms.float32)
    dispatch_lists(op, _fallback, (), (sums,), (key, counter, *settings))


@staged
def _plan(
    sums: Any, key: Any, counter: Any, deviation: Any, scale: Any
) -> tuple[Choice, float | None, float | None]:
    check.require_some_floats("sums", sums)
    check.require_targets(sums=sums)
    for i, total in enumerate(sums):
        check.require_dtype(f"sums[{i}]", total, ms.float32)
    for name, words in (("key", key), ("counter", counter)):
        check.require_dtype(name, words, ms.int32)
        check.require_shape(name, words.shape, (2,))
    constants = check.scalar("deviation", deviation), check.scalar("scale", scale)
    return choose(_KERNEL.for_lists_of(len(sums)), sums), *constants


_for_each = ops.HyperMap()
# Without seeds the system seeds it. `ops.standard_normal` would follow `ms.set_seed`, and so draw
# the same noise again after a resume, and on every worker.
_standard_normal = ops.StandardNormal()


def _fallback(
    sums: Sequence[Parameter],
    _key: Tensor,
    _counter: Tensor,
    deviation: float | Tensor,
    scale: float | Tensor,
) -> None:
    _for_each(partial(_noise_one, _amount(deviation), _amount(scale)), tuple(sums))


def _amount(value: float | Tensor) -> Tensor:
    return scalar_as(nan_outside(AMOUNT, value), ms.float32)


def _noise_one(deviation: Tensor, scale: Tensor, total: Parameter) -> bool:
    if not is_empty(total):
        z = _standard_normal((total.size,)).reshape(total.shape)  # It draws no 0-d tensor.
        assign(total, (total + deviation * z) * scale)
    return True


_KERNEL = Kernel(ADD_NOISE)
