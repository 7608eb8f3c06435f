"""Argument checks. All but the shape checks at the end are for staged code."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, Callable

import mindspore as ms
import numpy as np

from mindspore_fused._runtime import (
    RunTimeValue,
    TensorSpec,
    distinct_dtypes,
    is_eager,
    is_on_cpu,
    is_tracing,
    shape_check,
    shapes_of,
)

FLOATS = (ms.float32, ms.float16, ms.bfloat16, ms.float64)
INTEGERS = (
    ms.bool_,
    *[getattr(ms, f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)],
)
MAX_TENSORS = 65536  # As in csrc/core/arguments.h.
TENSORS = (ms.Tensor, TensorSpec)

Shape = tuple[int, ...]


def _kind(value: Any) -> str:
    return f"a Tensor of {value.dtype}" if isinstance(value, TENSORS) else type(value).__name__


def require_float(name: str, tensor: Any) -> None:
    if not (isinstance(tensor, TENSORS) and tensor.dtype in FLOATS):
        raise TypeError(f"{name} must be a float Tensor, not {_kind(tensor)}")


def require_optional_float(name: str, tensor: Any) -> None:
    if tensor is not None:
        require_float(name, tensor)


def require_dtype(name: str, tensor: Any, dtype: Any) -> None:
    if not (isinstance(tensor, TENSORS) and tensor.dtype == dtype):
        raise TypeError(f"{name} must be a {dtype} Tensor, not {_kind(tensor)}")


def require_index(name: str, tensor: Any) -> None:
    if not (isinstance(tensor, TENSORS) and tensor.dtype in (ms.int32, ms.int64)):
        raise TypeError(f"{name} must be an int32 or int64 Tensor, not {_kind(tensor)}")


def require_one_of(name: str, value: Any, allowed: Sequence[Any]) -> None:
    for option in allowed:
        if type(value) is type(option) and value == option:
            return
    raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")


def is_narrow(compute_dtype: Any) -> bool:
    if compute_dtype is None:
        return False
    if not (
        isinstance(compute_dtype, ms.dtype.Type) and compute_dtype in (ms.float32, ms.bfloat16)
    ):
        raise ValueError(
            f"compute_dtype must be None, ms.float32 or ms.bfloat16, not {compute_dtype!r}"
        )
    return bool(compute_dtype == ms.bfloat16)


def is_size(value: Any) -> bool:
    return isinstance(value, (int, RunTimeValue)) and not isinstance(value, bool)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be a bool, not {_kind(value)}")
    return bool(value)


def count(name: str, value: Any, least: int) -> int:
    if not isinstance(value, (int, np.integer)) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def number(name: str, value: Any, low: float = 0.0, high: float = math.inf) -> float:
    """A finite Python number in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a constant number, not {_kind(value)}")
    result = float(value)
    if not (low <= result <= high and math.isfinite(result)):
        raise ValueError(f"{name} must be finite and in [{low:g}, {high:g}], not {result}")
    return result


def share(name: str, value: Any) -> float:
    return number(name, value, 0, 1)


def divisor(name: str, value: Any) -> float:
    if number(name, value, -math.inf) <= 0:
        raise ValueError(f"{name} must be above 0")
    return float(value)


def limit(name: str, value: Any) -> float:
    """Above 0. Infinity is no limit."""
    return math.inf if isinstance(value, Real) and value == math.inf else divisor(name, value)


def require_in_range(name: str, tensor: Any, check: Callable[[str, float], Any]) -> None:
    """Checks a Tensor's values as numbers, where that costs no wait for a device.

    Elsewhere a value out of range is left to the kernel or the fallback, and gives NaN.
    """
    if is_eager() and is_on_cpu() and not is_tracing():
        values = tensor.asnumpy().astype(np.float64)
        check(name, values.min())
        check(name, values.max())


def scalar(name: str, value: Any, check: Callable[[str, Any], float] = number) -> float | None:
    """What `check` makes of a number, or None for a one-element Tensor."""
    if not isinstance(value, TENSORS):
        return check(name, value)
    if value.dtype not in (ms.int32, ms.int64):
        require_float(name, value)
    if tuple(value.shape) not in ((), (1,)):
        raise ValueError(f"{name} must hold one value, but has shape {value.shape}")
    require_in_range(name, value, check)
    return None


def require_list(name: str, tensors: Any) -> None:
    if not isinstance(tensors, (tuple, list)):
        kind = _kind(tensors)
        if tensors is None and not is_eager():  # The compiler describes both alike.
            kind = "None or one whose length is dynamic"
        raise TypeError(f"{name} must be a tuple or list of Tensors, not {kind}")
    if len(tensors) > MAX_TENSORS:
        raise ValueError(
            f"{name} has {len(tensors)} tensors, and a call takes {MAX_TENSORS}: split it"
        )
    if all(issubclass(kind, TENSORS) for kind in set(map(type, tensors))):
        return
    for i, tensor in enumerate(tensors):
        if not isinstance(tensor, TENSORS):
            raise TypeError(f"{name}[{i}] must be a Tensor, not {_kind(tensor)}")


def require_floats(name: str, tensors: Sequence[Any]) -> None:
    if not all(dtype in FLOATS for dtype in distinct_dtypes(tensors)):
        for i, tensor in enumerate(tensors):
            require_float(f"{name}[{i}]", tensor)


def require_some_floats(name: str, tensors: Any) -> None:
    require_list(name, tensors)
    require_floats(name, tensors)
    if not tensors:
        raise ValueError(f"{name} must hold at least one Tensor")


def require_targets(**lists: Sequence[Any]) -> None:
    """What an op updates in place must be distinct Parameters. The runtime checks their memory."""
    seen: set[int] = set()
    for name, tensors in lists.items():
        for i, tensor in enumerate(tensors):
            if not (isinstance(tensor, ms.Parameter) or getattr(tensor, "is_parameter", False)):
                raise TypeError(f"{name}[{i}] is updated in place, so it must be a Parameter")
            # A graph does not say which Parameter is which. There the kernel compares addresses.
            if id(tensor) in seen:
                raise ValueError(f"{name}[{i}] is listed twice, and would be updated twice")
            seen.add(id(tensor))


def require_same_shapes(
    name: str, tensors: Sequence[Any], models_name: str, models: Sequence[Any]
) -> None:
    if len(tensors) != len(models):
        raise ValueError(f"{name} has {len(tensors)} tensors, but {models_name} has {len(models)}")
    for i, (shape, wanted) in enumerate(zip(shapes_of(tensors), shapes_of(models))):
        if shape != wanted and not _could_be(shape, wanted):
            raise ValueError(f"{name}[{i}] has shape {shape}, but {models_name}[{i}] has {wanted}")


def require_pairs(name: str, targets: Any, sources_name: str, sources: Any) -> None:
    """Each target has a source of its shape: two floats, or two integers of one dtype."""
    require_list(name, targets)
    require_list(sources_name, sources)
    require_targets(**{name: targets})
    require_same_shapes(sources_name, sources, name, targets)
    for i, (target, source) in enumerate(zip(targets, sources)):
        if target.dtype is source.dtype is ms.float32:
            continue
        if target.dtype in INTEGERS:
            require_dtype(f"{sources_name}[{i}]", source, target.dtype)
        else:
            require_float(f"{name}[{i}]", target)
            require_float(f"{sources_name}[{i}]", source)


def _could_be(partly_known: Shape, shape: Shape) -> bool:
    return partly_known == (-2,) or (
        len(partly_known) == len(shape) and all(a in (b, -1) for a, b in zip(partly_known, shape))
    )


@shape_check
def require_shape(name: str, shape: Shape, expected: Shape) -> bool:
    if shape != expected:
        raise ValueError(f"{name} must have shape {expected}, not {shape}")
    return True


@shape_check
def require_product(input: Shape, weight: Shape) -> bool:
    """For `input @ weight.T`."""
    if input[-1] != weight[-1]:
        raise ValueError(f"weight of shape {weight} does not fit input of shape {input}")
    return True


@shape_check
def require_last_axis(name: str, shape: Shape) -> bool:
    if len(shape) == 0:
        raise ValueError(f"{name} must have at least one dimension")
    return True
