"""Holds a user's side against the first."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from mindspore_fused._probes import TOLERANCE
from mindspore_fused.benchmark import agreement
from mindspore_fused.benchmark._callable_side import CallableSide
from mindspore_fused.benchmark._values import Arrays


def why_no_evidence(reference: CallableSide) -> str | None:
    """Why a check against it could not fail."""
    evidence = [*reference.results.values(), *(reference.state[path] for path in reference.written)]
    if not evidence:
        return "returns no tensor, and changes no argument and no weight"
    if all(array.size and np.isnan(_widened(array)).all() for array in evidence):
        return "gives nothing but NaN"
    if reference.gradients and not any(_widened(g).any() for g in reference.gradients.values()):
        return "has only zeros for gradients"
    return None


def default_tolerance(reference: CallableSide) -> float:
    """No other side has a say, or it could excuse itself by rounding its result."""
    dtypes = {array.dtype.name for array in (reference.results | reference.state).values()}
    return max(TOLERANCE.get(dtype, TOLERANCE["float32"]) for dtype in ("float32", *dtypes))


def fault(side: CallableSide, reference: CallableSide, tolerance: float) -> str | None:
    if side.results.keys() != reference.results.keys():
        got, expected = (", ".join(s.results) or "nothing" for s in (side, reference))
        return f"returns {got}, where the first side returns {expected}"
    written = _shared(side.state, reference.state) & (side.written | reference.written)
    later = side.later_results.keys() & reference.later_results.keys()
    gradients = _shared(side.gradients, reference.gradients)
    for got_arrays, expected_arrays, paths, when in (
        (side.results, reference.results, reference.results.keys(), ""),
        (side.state, reference.state, written, " after the call"),
        (side.later_results, reference.later_results, later, " of the second call"),
        (side.gradients, reference.gradients, gradients, ""),
    ):
        chosen = {path: array for path, array in expected_arrays.items() if path in paths}
        for path, difference in _differences(got_arrays, chosen, tolerance):
            return f"{path}{when} {difference}"
    return None


def caveats(side: CallableSide, reference: CallableSide) -> Iterator[str]:
    """How a side's work differs from the first's, or goes unchecked."""
    for path, expected in reference.results.items():
        if path in side.results and (dtype := side.results[path].dtype) != expected.dtype:
            yield f"{path} is {dtype}, where the first side's is {expected.dtype}"
            break
    ours, theirs = (sum(g.size for g in s.gradients.values()) for s in (side, reference))
    if ours != theirs:
        yield (
            f"its gradients hold {ours:,} values and the first side's {theirs:,}, so they do "
            "unequal work. Only a side that is a Cell gets the gradients of its weights"
        )
    unmatched = side.gradients.keys() - _shared(side.gradients, reference.gradients)
    unmatched |= (side.written | reference.written) - _shared(side.state, reference.state)
    if unmatched:
        more = f" and {len(unmatched) - 1} more" * (len(unmatched) > 1)
        yield f"unchecked, since only one of the sides has it: {min(unmatched)}{more}"


def _shared(got: Arrays, expected: Arrays) -> set[str]:
    """Two Cells need not have the same weights."""
    return {path for path in got.keys() & expected if got[path].shape == expected[path].shape}


def _differences(got: Arrays, expected: Arrays, tolerance: float) -> Iterator[tuple[str, str]]:
    for path, array in expected.items():
        if got[path].shape != array.shape:
            yield path, f"has the shape {got[path].shape}, not {array.shape}"
            return
        if array.dtype.kind in "biu" and (count := np.count_nonzero(got[path] != array)):
            yield path, f"differs in {count} of {array.size} whole numbers"
    paths = [path for path, array in expected.items() if array.dtype.kind not in "biu"]
    both = ([_widened(arrays[path]) for path in paths] for arrays in (got, expected))
    for path, error in zip(paths, agreement.errors(*both)):
        if error > tolerance:
            yield path, f"is {agreement.described(error)}, and the tolerance is {tolerance:g}"


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)
