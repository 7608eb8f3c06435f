"""`compare`: checks and times a user's own callables."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Number, Real
from typing import Any, Callable

import msgspec
import numpy as np

from mindspore_fused._runtime import machine
from mindspore_fused.benchmark import _checking, _values, agreement, timing
from mindspore_fused.benchmark._callable_side import CallableSide
from mindspore_fused.benchmark.report import Report
from mindspore_fused.benchmark.results import FORMAT, Case, Run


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
            the first side's dtypes. `math.inf` checks nothing.
    """
    _require_valid(sides, name, rounds, tolerance)
    first = next(iter(sides))
    calls, notes = _checked(sides, args, backward, tolerance)
    timers = {key: c if isinstance(c, str) else timing.timer(c) for key, c in calls.items()}
    shapes = list(filter(None, map(_shape, args)))
    result = timing.measure(_case(name, args, shapes, backward), timers, rounds, warm_ups=2)
    result = msgspec.structs.replace(result, shapes=shapes, notes=notes)
    pairs = [(other, first) for other in sides if other != first]
    return Report(Run(FORMAT, machine.describe(), {}, list(sides), [result], pairs))


def _checked(
    sides: Mapping[str, Callable[..., Any]],
    args: Sequence[Any],
    backward: bool,
    tolerance: float | None,
) -> tuple[dict[str, Callable[[], Any] | str], list[str]]:
    """Each side's call or else its fault, and what the reader should know of the check."""
    first, *others = sides
    reference = CallableSide(sides[first], args, backward)
    checks = bool(others) and tolerance != math.inf
    if checks and (reason := _checking.why_no_evidence(reference)):
        raise ValueError(
            f"sides[{first!r}] {reason}, so there is nothing to check the others against. "
            "To time them without a check, pass tolerance=math.inf"
        )
    if tolerance is None:
        tolerance = _checking.default_tolerance(reference)
    calls: dict[str, Callable[[], Any] | str] = {first: reference.call}
    notes, held = [], []  # Until all are checked, no side's result may free its memory.
    for other in others:
        try:
            held.append(side := CallableSide(sides[other], args, backward, reference))
        except Exception as error:
            calls[other] = agreement.failure(error)
            continue
        fault = _checking.fault(side, reference, tolerance) if checks else None
        calls[other] = fault or side.call
        notes += [f"{other}: {caveat}" for caveat in _checking.caveats(side, reference)]
    return calls, notes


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


def _tensors(value: Any) -> list[Any]:
    return [leaf for _, leaf in _values.leaves(value) if not isinstance(leaf, Number)]


def _shape(arg: Any) -> tuple[int, ...]:
    """A list of tensors has their count, and their mean size."""
    if hasattr(arg, "__array__"):
        return tuple(np.shape(arg))
    sizes = [math.prod(np.shape(tensor)) for tensor in _tensors(arg)]
    return (len(sizes), sum(sizes) // len(sizes)) if sizes else ()


def _case(name: str, args: Sequence[Any], shapes: list[tuple[int, ...]], backward: bool) -> Case:
    dtype = next((_values.as_array(tensor).dtype.name for tensor in _tensors(args)), "float32")
    words = [name, ", ".join(filter(None, map(_described, args)))]
    words += [dtype] * (dtype != "float32") + ["+backward"] * bool(backward)
    title = " ".join(filter(None, words)) or "call"
    return Case(title, name, shapes[0] if shapes else (), dtype, bool(backward), {}, None)


def _described(arg: Any) -> str:
    if isinstance(arg, (Number, str)):
        return str(arg)
    if hasattr(arg, "__array__"):
        return "x".join(map(str, _shape(arg))) or "0-d"
    if sizes := [math.prod(np.shape(tensor)) for tensor in _tensors(arg)]:
        return f"{len(sizes)} tensors of {sum(sizes):,} values"
    return str(arg) if isinstance(arg, (tuple, list)) and len(arg) <= 8 else ""
