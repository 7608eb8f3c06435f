"""Walks, reads and copies what a user's callables take and return."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any, Callable

import mindspore as ms
import numpy as np
from mindspore import Parameter, ParameterTuple, Tensor

Arrays = dict[str, np.ndarray]  # By a name for messages, such as "result[1]".


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The tensors, arrays and numbers in nested tuples, lists, dicts and dataclasses."""
    if isinstance(value, (tuple, list, Mapping)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, f"{name}[{key!r}]")
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from leaves(getattr(value, field.name), f"{name}.{field.name}")
    elif isinstance(value, Number) or hasattr(value, "__array__"):
        yield name, value


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (tuple, list, ParameterTuple):
        return type(value)([mapped(function, item) for item in value])
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(mapped(function, item) for item in value)
    if isinstance(value, Mapping):
        return {key: mapped(function, item) for key, item in value.items()}
    return function(value)


def _is_pytorchs(leaf: Any) -> bool:
    return hasattr(leaf, "__torch_function__")


def as_array(leaf: Any) -> np.ndarray:
    """A copy, since later calls may write to the original."""
    if _is_pytorchs(leaf):
        leaf = leaf.detach().cpu()
        is_bfloat16 = str(leaf.dtype) == "torch.bfloat16"  # Which it cannot give to NumPy.
        leaf = Tensor(leaf.float().numpy(), ms.bfloat16) if is_bfloat16 else leaf.numpy()
    return np.array(leaf.asnumpy() if isinstance(leaf, Tensor) else leaf)


def arrays(value: Any, name: str) -> Arrays:
    return {path: as_array(leaf) for path, leaf in leaves(value, name)}


def copied(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf.copy(order="K")
    if _is_pytorchs(leaf):
        return leaf.detach().clone().requires_grad_(leaf.requires_grad)
    # A copy of a view would be contiguous, and so be another workload.
    if not isinstance(leaf, Tensor) or not leaf.is_contiguous():
        return leaf
    copy = Tensor(as_array(leaf), leaf.dtype)
    return Parameter(copy, leaf.name, leaf.requires_grad) if isinstance(leaf, Parameter) else copy


def changed(before: Arrays, after: Arrays) -> set[str]:
    return {
        path for path in before.keys() & after if before[path].tobytes() != after[path].tobytes()
    }
