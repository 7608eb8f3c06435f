"""The forms in which stock takes a number."""

from __future__ import annotations

from typing import Any

import numpy as np
from mindspore import Tensor


def as_number(value: Any) -> Any:
    """The Python number in a NumPy scalar or a one-element Tensor, or else `value` as it is.

    For constructors and staged code. A graph hides a Tensor's value, which leaves it to be refused.
    """
    if isinstance(value, Tensor) and value.shape in ((), (1,)):
        return value.asnumpy().item()
    return value.item() if isinstance(value, np.generic) else value
