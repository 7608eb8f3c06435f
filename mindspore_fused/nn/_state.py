"""What the EMA and the optimizers need of their Parameters, beyond what a Cell gives."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from functools import cache
from typing import Any, Callable

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn

from mindspore_fused._runtime import is_on_cpu, staged
from mindspore_fused.ops._copy import copy_into


class _State:
    """A Parameter of ours. Loading keeps it where it is, and no enclosing Cell can rename it."""

    name: Any
    shape: tuple[int, ...]
    asnumpy: Callable[[], np.ndarray]
    # Gets each value that is loaded, and returns the one to keep.
    on_load: weakref.WeakMethod[Callable[[int], int]] | None = None
    on_host: np.ndarray | None = None  # For `recall`.

    def set_data(self, data: Any, slice_shape: bool = False) -> Any:
        """Stock's would take over the memory of `data`, which a checkpoint's dict shares with all
        that is loaded from it, and leave functions under `ms.jit` on the old memory."""
        if isinstance(data, (int, float)):
            data = np.full(self.shape, data)
        if not isinstance(data, (Tensor, np.ndarray)):
            raise TypeError(f"{self.name} takes a Tensor or a number, not {type(data).__name__}")
        if data.shape != self.shape and not data.size == math.prod(self.shape) == 1:
            raise ValueError(f"{self.name} has shape {self.shape}, not {data.shape}")
        if self.on_load and (check := self.on_load()):
            data = np.array(check(int(data.item())))
        self.on_host = None
        copy_into((self,), (copy_for(self, data),))
        return self

    def assign_value(self, value: Tensor) -> Any:
        """`Cell.load_state_dict` loads through this."""
        self.on_host = None
        return super().assign_value(value)  # type: ignore[misc]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return state, (self.name, self.asnumpy())

    def __deepcopy__(self, memo: dict[int, Any]) -> Parameter:
        return state(self.name, self.asnumpy())


@cache
def _state_class(base: Any) -> type:
    return type("State", (_State, base), {"name": property(base.name.fget, lambda self, _: None)})


def state(name: str, values: np.ndarray | np.generic) -> Parameter:
    """An untrained Parameter that is loaded in place, under a key that nothing can change."""
    parameter = Parameter(Tensor(np.array(values)), name, requires_grad=False)
    parameter.__class__ = _state_class(parameter.__class__)
    return parameter


def is_state(tensor: Tensor) -> bool:
    return isinstance(tensor, _State)


@cache
def _numpy_dtype(dtype: Any) -> Any:
    """`ms.dtype_to_nptype` logs a warning at each call."""
    return Tensor(np.zeros(1), dtype).asnumpy().dtype


def copy_for(parameter: Tensor, value: Tensor | np.ndarray) -> Tensor:
    """A copy of `value` with the Parameter's dtype and shape."""
    values = value.asnumpy() if isinstance(value, Tensor) else value
    return Tensor(values.astype(_numpy_dtype(parameter.dtype)).reshape(parameter.shape))


def hold(cell: nn.Cell, **values: Any) -> None:
    """Sets attributes whose Parameters the Cell uses, but must neither save nor rename."""
    for name, value in values.items():
        object.__setattr__(cell, name, value)


def write(parameter: Parameter, value: Any) -> None:
    """In place, so that compiled code sees it. `set_data` would move the Parameter."""
    write_all((parameter,), (value,))


def write_all(parameters: Sequence[Parameter], values: Sequence[Any]) -> None:
    """The same for several, in one op."""
    arrays = [np.full(p.shape, v, _numpy_dtype(p.dtype)) for p, v in zip(parameters, values)]
    states = [(p, array) for p, array in zip(parameters, arrays) if is_state(p)]
    for parameter, _ in states:
        parameter.on_host = None  # In case the copy is interrupted.
    copy_into(parameters, [Tensor.from_numpy(array) for array in arrays])
    for parameter, array in states:
        parameter.on_host = array


def recall(parameter: Parameter) -> np.ndarray:
    """The values of a state that only `write` and loading change. Do not write to them.

    Reading an accelerator's memory waits for all its work, so there the host remembers them.
    """
    values: np.ndarray | None = None if is_on_cpu() else parameter.on_host
    if values is None:
        values = parameter.on_host = parameter.asnumpy().copy()
    return values


def as_typed(value: Any) -> float:
    """The number that was rounded to this float32, if it had few digits: 0.1, not 0.10000000149."""
    return float(str(np.float32(value)))


class FullPrecision:
    """Makes a Cell ignore amp, which would round its weights and rates to 16 bits as it reads."""

    def add_flags(self, **flags: bool) -> Any:
        kept = {name: on for name, on in flags.items() if name not in ("fp16", "bf16", "fp32")}
        return super().add_flags(**kept)  # type: ignore[misc]


@staged
def require_whole_weights(user: str) -> None:
    mode = ms.get_auto_parallel_context("parallel_mode")
    is_sharding = ms.get_auto_parallel_context("enable_parallel_optimizer")
    if is_sharding or mode not in ("stand_alone", "data_parallel"):
        raise RuntimeError(
            f"{user} needs whole weights on every worker, but "
            f"{'the parallel optimizer' if is_sharding else mode} may shard them. Use data_parallel"
        )
