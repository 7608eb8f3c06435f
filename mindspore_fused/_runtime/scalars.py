"""Settings for an accelerator's eager calls."""

from __future__ import annotations

from functools import lru_cache

import mindspore as ms
from mindspore import Tensor


@lru_cache(maxsize=256, typed=True)
def scalar_tensor(number: float) -> Tensor:
    """A number as the 0-d Tensor that a kernel reads. One that recurs is uploaded once.

    The GPU plugin compiles an eager op anew for each value of a Python number, keeps it for ever,
    and waits for the stream. A Tensor's value is no part of its key, and goes up without a wait.
    """
    return Tensor(number, ms.int64 if isinstance(number, int) else ms.float32)
