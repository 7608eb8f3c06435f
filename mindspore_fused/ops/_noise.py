"""Gaussian noise on many tensors in place, in one op, for the private train step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor

from mindspore_fused._catalog.noise import ADD_NOISE
from mindspore_fused._runtime import Choice, Kernel, choose, dispatch_lists, staged
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._noise_fallback import fallback_noise
from mindspore_fused.ops._precision import setting

_KERNEL = Kernel(ADD_NOISE)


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
    dispatch_lists(op, fallback_noise, (), (sums,), (key, counter, *settings))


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
