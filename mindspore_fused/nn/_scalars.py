"""The arithmetic around a step, written once for numbers on the host and Tensors on a device.

An eager step on CPU keeps to the host, because each op of MindSpore's would wake its queue. On a
GPU an eager `+`, `-` or cast waits for the stream, and the functions here do not.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, ops

from mindspore_fused._runtime import is_eager, is_on_cpu, staged
from mindspore_fused.nn._state import write_all
from mindspore_fused.ops._precision import scalar_as


@staged
def is_on_host() -> bool:
    return is_eager() and is_on_cpu()


def read(x: Tensor) -> Any:
    """On the host, a Python number or an array of several."""
    if not is_on_host():
        return x
    values = x.asnumpy()
    return values.item() if values.size == 1 else values.astype(np.float64)


def as_setting(x: Any) -> float | Tensor:
    """What a kernel takes."""
    if isinstance(x, Tensor):
        return x
    if is_eager() and isinstance(x, np.ndarray):
        return Tensor.from_numpy(x.astype(np.float32))
    return float(x)


def store(parameters: Sequence[Parameter], values: Sequence[Any]) -> None:
    if not isinstance(values[0], Tensor):
        write_all(parameters, values)
        return
    for i in range(len(parameters)):
        ops.assign(parameters[i], values[i])


def where(condition: Any, a: Any, b: Any) -> Any:
    """Beside a Tensor as the condition, a Python number counts as float32."""
    if not isinstance(condition, Tensor):
        return a if condition else b
    return ops.select(condition, _as_tensor(a), _as_tensor(b))


def _as_tensor(x: Any) -> Tensor:
    return x if isinstance(x, Tensor) else scalar_as(x, ms.float32)


def add(a: Any, b: Any) -> Any:
    return ops.add(a, b) if isinstance(a, Tensor) or isinstance(b, Tensor) else a + b


def real(count: Any) -> Any:
    return ops.mul(count, _as_tensor(1.0)) if isinstance(count, Tensor) else float(count)


def at_least(x: Any, floor: Any) -> Any:
    return ops.maximum(x, floor) if isinstance(x, Tensor) else max(x, floor)


def exp(x: Any) -> Any:
    return ops.exp(x) if isinstance(x, Tensor) else np.exp(x)


def sqrt(x: Any) -> Any:
    return ops.sqrt(x) if isinstance(x, Tensor) else np.sqrt(x)


def is_finite(x: Any) -> Any:
    return ops.isfinite(x) if isinstance(x, Tensor) else bool(np.isfinite(x))
