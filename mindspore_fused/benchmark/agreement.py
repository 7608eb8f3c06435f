"""Whether a side's results are the right ones. NumPy only."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

_ROUNDING = 1e-6  # What float32 leaves of a sum whose terms cancel, as a share of such a term.


def errors(got: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> list[float]:
    """For results of one kind, such as gradients: each one's worst error over its largest value.

    A result that is zero, to within rounding, has no scale, and borrows that of the others.
    """
    sizes = [float(np.abs(e[np.isfinite(e)]).max(initial=0)) for e in expected]
    largest = max(sizes, default=0.0) or 1.0
    scales = [size if size > _ROUNDING * largest else largest for size in sizes]
    return [_worst_difference(g, e) / scale for g, e, scale in zip(got, expected, scales)]


def _worst_difference(got: np.ndarray, expected: np.ndarray) -> float:
    """An infinity or a NaN is right where the same is expected, and infinitely wrong elsewhere."""
    differs = (got != expected) & ~(np.isnan(got) & np.isnan(expected))
    worst = float(np.abs(got[differs] - expected[differs]).max(initial=0))
    return np.inf if np.isnan(worst) else worst


def described(error: float) -> str:
    return "off by an infinity or a NaN" if error == np.inf else f"off by {error:.1e}"


def failure(error: Exception) -> str:
    """The start of an exception's message, on one line."""
    lines = [line.strip("- ") for line in str(error).splitlines()]
    return f"failed: {' '.join(filter(None, lines))[:200] or type(error).__name__}"
