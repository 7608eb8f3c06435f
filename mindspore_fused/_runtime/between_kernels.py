"""What a block does to tensors between its kernels.

Beside direct calls these run in NumPy, so that the block never waits for MindSpore's queue.
Elsewhere they are MindSpore's own ops. A result may share its argument's memory, which MindSpore
then does not know: give none to a user, unless nothing else holds that argument.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from mindspore_fused._runtime.autograd import is_differentiating, is_tracing, record
from mindspore_fused._runtime.choice import has_cpu_kernels
from mindspore_fused._runtime.direct import empty_array
from mindspore_fused._runtime.staging import is_eager, staged


@staged
def stays_here(x: Any) -> bool:
    is_direct = is_eager() and has_cpu_kernels() and not is_tracing()
    return is_direct and x.dtype in (ms.float32, ms.float16, ms.bool_) and 0 not in x.shape


def _in_numpy(forward: Callable[..., Any], backward: Callable[[Any], Any], *inputs: Tensor) -> Any:
    """`backward` maps the result's gradient to a tuple of the inputs'."""

    def run(*tensors: Tensor) -> Any:
        result = forward(*[tensor.asnumpy() for tensor in tensors])
        is_one = isinstance(result, np.ndarray)
        return Tensor.from_numpy(result) if is_one else tuple(map(Tensor.from_numpy, result))

    if not is_differentiating():
        return run(*inputs)
    return record(run, lambda *args: backward(args[-1]), (False,) * (len(inputs) + 1), inputs)


def reshape(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return _reshape_here(x, shape) if stays_here(x) else x.reshape(shape)


def _reshape_here(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    before = x.shape
    return _in_numpy(lambda array: array.reshape(shape), lambda dy: (reshape(dy, before),), x)


def swap_heads(x: Tensor) -> Tensor:
    """Between (B, S, H, D) and (B, H, S, D). One token needs no transposition."""
    batch, first, second, size = x.shape
    return (
        reshape(x, (batch, second, first, size)) if first == 1 or second == 1 else x.swapaxes(1, 2)
    )


def split(x: Tensor, size: int, axis: int) -> tuple[Tensor, ...]:
    """Into parts of `size`, which divides the axis."""
    return _split_here(x, size, axis) if stays_here(x) else tuple(ops.split(x, size, axis))


def _split_here(x: Tensor, size: int, axis: int) -> Any:
    def forward(array: np.ndarray) -> list[np.ndarray]:
        parts = np.split(array, array.shape[axis] // size, axis)
        return [part if part.flags.c_contiguous else _joined([part], axis) for part in parts]

    def backward(parts: Sequence[Any]) -> tuple[Tensor]:
        some = next(part for part in parts if part is not None)
        return (_join([ops.zeros_like(some) if p is None else p for p in parts], size, axis),)

    return _in_numpy(forward, backward, x)


def _joined(arrays: Sequence[np.ndarray], axis: int) -> np.ndarray:
    shape = list(arrays[0].shape)
    shape[axis] = sum(array.shape[axis] for array in arrays)
    return np.concatenate(arrays, axis, out=empty_array(tuple(shape), arrays[0].dtype))


def _join(parts: Sequence[Tensor], size: int, axis: int) -> Tensor:
    return _in_numpy(
        lambda *arrays: _joined(arrays, axis), lambda dy: split(dy, size, axis), *parts
    )


def append(first: Tensor, second: Tensor, axis: int) -> Tensor:
    if _is_unrecorded_here(first, second):
        return Tensor.from_numpy(_joined([first.asnumpy(), second.asnumpy()], axis))
    return ops.cat((first, second), axis)


@staged
def _is_unrecorded_here(a: Any, b: Any) -> bool:
    return bool(stays_here(a) and stays_here(b) and a.dtype == b.dtype and not is_differentiating())


def add(a: Tensor, b: Tensor) -> Tensor:
    return _add_here(a, b) if stays_here(a) and _are_alike(a, b) else a + b


@staged
def _are_alike(a: Any, b: Any) -> bool:
    return bool(a.shape == b.shape and a.dtype == b.dtype)


def _add_here(a: Tensor, b: Tensor) -> Tensor:
    def forward(first: Any, second: Any) -> Any:
        with np.errstate(all="ignore"):
            return np.add(first, second, out=empty_array(first.shape, first.dtype))

    return _in_numpy(forward, lambda dy: (dy, dy), a, b)


def fork(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x` for each of two uses. Autograd would add up their gradients in the queue."""
    return _fork_here(x) if _is_recorded_here(x) else (x, x)


@staged
def _is_recorded_here(x: Any) -> bool:
    return is_eager() and is_differentiating() and stays_here(x)


def _fork_here(x: Tensor) -> Any:
    def backward(both: Sequence[Any]) -> tuple[Tensor]:
        first, second = both
        return (second if first is None else first if second is None else add(first, second),)

    return _in_numpy(lambda array: (array, array), backward, x)
