"""What the float64 meanings share. Kernels are checked against those, and never call them."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

Array = Any
Backward = Callable[..., tuple[Array, ...]]  # From an output's gradient to those of the inputs.


def sum_to(gradient: Array, operand: Array | None) -> Array | None:
    """Undoes the broadcasting of `operand`."""
    if operand is None:
        return None
    gradient = gradient.sum(tuple(range(gradient.ndim - operand.ndim)))
    return gradient.sum(tuple(i for i, n in enumerate(operand.shape) if n == 1), keepdims=True)


def to_bfloat16(x: Array) -> Array:
    """The nearest value with eight significant bits, and the even one of two."""
    fraction, exponent = np.frexp(np.asarray(x, np.float64))
    return np.ldexp(np.round(fraction * 256), exponent - 8)
