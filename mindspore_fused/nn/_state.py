"""What EMA and LARS need of their Parameters, beyond what a Cell gives."""

from __future__ import annotations

from functools import cache
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn

from mindspore_fused._runtime import staged
from mindspore_fused.ops._copy import copy_into


@cache
def _with_fixed_name(base: Any) -> type:
    class FixedName(base):
        name = property(base.name.fget, lambda self, name: None)

        def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
            return state, (self.name, self.asnumpy())

        def __deepcopy__(self, memo: dict[int, Any]) -> Parameter:
            return state(self.name, self.asnumpy())

    return FixedName


def state(name: str, values: np.ndarray | np.generic) -> Parameter:
    """An untrained Parameter whose checkpoint key no enclosing Cell can change."""
    parameter = Parameter(Tensor(np.array(values)), name, requires_grad=False)
    parameter.__class__ = _with_fixed_name(parameter.__class__)
    return parameter


def hold(cell: nn.Cell, **values: Any) -> None:
    """Sets attributes whose Parameters the Cell uses, but must neither save nor rename."""
    for name, value in values.items():
        object.__setattr__(cell, name, value)


def write(parameter: Parameter, value: Any) -> None:
    """In place, so that compiled code sees it. `set_data` would move the Parameter."""
    values = np.full(parameter.shape, value, parameter.asnumpy().dtype)
    copy_into((parameter,), (Tensor(values),))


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
