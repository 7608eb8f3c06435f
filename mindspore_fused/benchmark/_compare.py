"""`compare`: checks and times a user's own callables."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Number, Real
from typing import Any, Callable

import numpy as np

from mindspore_fused._probes import TOLERANCE
from mindspore_fused._runtime import machine
from mindspore_fused.benchmark import agreement, timing
from mindspore_fused.benchmark._callable_side import Arrays, CallableSide, as_array, leaves
from mindspore_fused.benchmark.report import Report
from mindspore_fused.benchmark.results import FORMAT, Case, Run

_UNCHECKED = "To time the sides without a check, pass tolerance=math.inf"


def compare(
    sides: Mapping[str, Callable[..., Any]],
    *args: Any,
    backward: bool = False,
    name: str = "",
    rounds: int = timing.ROUNDS,
    tolerance: float | None = None,
) -> Report:
    """Calls each of `sides` with `args`, checks it against the first, and times them in turn.

    A later side that raises or disagrees is not timed, and the report says why.

    Args:
        backward: Also check and time the gradients of float Tensor arguments and a Cell's weights.
        name: Starts the name of the report's row, which goes on to describe `args`.
        rounds: How many timings each side gets.
        tolerance: The error allowed, as a share of a result's largest value. By default it follows
            the dtypes. `math.inf` checks nothing.
    """
    _require_valid(sides, name, rounds, tolerance)
    first, *others = sides
    reference = CallableSide(sides[first], args, backward)
    if tolerance != math.inf and others:
        _require_evidence(first, reference, args)

    def checked(function: Callable[..., Any]) -> timing.Timer | str:
        try:
            side = CallableSide(function, args, backward)
            return _fault(side, reference, tolerance) or _warmed(side)
        except Exception as error:
            return agreement.failure(error)

    timers = {first: _warmed(reference), **{other: checked(sides[other]) for other in others}}
    result = timing.measure(_case(name, args, backward), timers, rounds)
    pairs = [(other, first) for other in others]
    return Report(Run(FORMAT, machine.describe(), {}, list(sides), [result], pairs))


def _require_valid(sides: Any, name: Any, rounds: Any, tolerance: Any) -> None:
    if not isinstance(sides, Mapping):
        raise TypeError(f"sides must be a dict of callables by name, not {type(sides).__name__}")
    if not sides:
        raise ValueError("sides is empty")
    for key, function in sides.items():
        if not isinstance(key, str):
            raise TypeError(f"a side's name must be a str, not {key!r}")
        if not callable(function) or isinstance(function, type):
            kind = "a class" if isinstance(function, type) else f"of type {type(function).__name__}"
            raise TypeError(f"sides[{key!r}] must be a function, a Cell or an op, but is {kind}")
    if not isinstance(name, str):
        raise TypeError(f"name must be a str, not {name!r}")
    if not isinstance(rounds, Integral) or rounds < 1:
        raise ValueError(f"rounds must be a whole number from 1, not {rounds!r}")
    if tolerance is not None and not (isinstance(tolerance, Real) and float(tolerance) >= 0):
        raise ValueError(f"tolerance must be None or a number from 0, not {tolerance!r}")


def _require_evidence(name: str, side: CallableSide, args: Sequence[Any]) -> None:
    """Refuses a check that could not fail."""
    given = {path: as_array(leaf) for path, leaf in leaves(tuple(args), "args")}
    written = [a for path, a in side.arguments.items() if a.tobytes() != given[path].tobytes()]
    evidence = [*side.results.values(), *written]
    if not evidence:
        raise ValueError(
            f"sides[{name!r}] returns no tensor and changes no argument, so there is nothing to "
            f"check the others against. {_UNCHECKED}"
        )
    if all(array.size and np.isnan(_widened(array)).all() for array in evidence):
        raise ValueError(f"sides[{name!r}] gives nothing but NaN. {_UNCHECKED}")


def _warmed(side: CallableSide) -> timing.Timer:
    """MindSpore compiles some things at the second call, and fills its pool of memory."""
    timer = timing.timer(side.call)
    timer(2)
    return timer


def _fault(side: CallableSide, reference: CallableSide, tolerance: float | None) -> str | None:
    if tolerance == math.inf:
        return None
    if side.results.keys() != reference.results.keys():
        got, expected = (", ".join(s.results) or "nothing" for s in (side, reference))
        return f"returns {got}, where the first side returns {expected}"
    if tolerance is None:
        arrays = [a for s in (side, reference) for a in (s.results | s.arguments).values()]
        tolerance = max(TOLERANCE.get(array.dtype.name, TOLERANCE["float32"]) for array in arrays)
    # Two Cells need not have the same weights. Those that share a name and a shape are compared.
    shared = {
        path: gradient
        for path, gradient in reference.weight_gradients.items()
        if path in side.weight_gradients and side.weight_gradients[path].shape == gradient.shape
    }
    gradients = side.gradients | side.weight_gradients
    return (
        _difference(side.results, reference.results, tolerance)
        or _difference(side.arguments, reference.arguments, tolerance, " after the call")
        or _difference(gradients, reference.gradients | shared, tolerance)
    )


def _difference(got: Arrays, expected: Arrays, tolerance: float, when: str = "") -> str | None:
    for path, array in expected.items():
        if got[path].shape != array.shape:
            return f"{path}{when} has the shape {got[path].shape}, not {array.shape}"
        if array.dtype.kind in "biu" and (count := np.count_nonzero(got[path] != array)):
            return f"{path}{when} differs in {count} of {array.size} whole numbers"
    paths = [path for path, array in expected.items() if array.dtype.kind not in "biu"]
    both = ([_widened(arrays[path]) for path in paths] for arrays in (got, expected))
    for path, error in zip(paths, agreement.errors(*both)):
        if error > tolerance:
            return f"{path}{when} is {agreement.described(error)}, and {tolerance:g} is allowed"
    return None


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _case(name: str, args: Sequence[Any], backward: bool) -> Case:
    """The largest tensor gives the shape and the dtype, by which rows are filtered and swept."""
    tensors = [leaf for _, leaf in leaves(tuple(args), "") if not isinstance(leaf, Number)]
    largest = as_array(max(tensors, key=lambda t: math.prod(t.shape), default=np.float32(0)))
    dtype = largest.dtype.name
    words = [name, ", ".join(filter(None, map(_described, args)))]
    words += [dtype] * (dtype != "float32") + ["+backward"] * bool(backward)
    title = " ".join(filter(None, words)) or "call"
    return Case(title, name, largest.shape, dtype, bool(backward), {}, None)


def _described(arg: Any) -> str:
    if isinstance(arg, (Number, str)):
        return str(arg)
    shapes = [leaf.shape for _, leaf in leaves(arg, "") if not isinstance(leaf, Number)]
    if hasattr(arg, "shape"):
        return "x".join(map(str, arg.shape)) or "0-d"
    if shapes:
        return f"{len(shapes)} tensors of {sum(map(math.prod, shapes)):,} values"
    return str(arg) if isinstance(arg, (tuple, list)) and len(arg) <= 8 else ""
