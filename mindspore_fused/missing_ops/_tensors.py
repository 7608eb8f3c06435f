"""Stand-ins that make, fill, move or order elements. Each has its primitive's arguments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from mindspore_fused._runtime import is_differentiating, why_unwritable


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, (Tensor, np.generic)) else value


def _dtype_of(*numbers: Any) -> Any:
    if all(isinstance(number, bool) for number in numbers):
        return ms.bool_
    return ms.int64 if all(isinstance(number, int) for number in numbers) else ms.float32


def arange(start: Any, end: Any, step: Any, dtype: Any = None) -> Tensor:
    """Not `ops.range`, which adds up its steps in float32 and refuses an empty range."""
    start, end, step = map(_number, (start, end, step))
    if step == 0 or (end - start) * step < 0:
        raise ValueError(f"a step of {step} does not lead from {start} to {end}")
    return Tensor(np.arange(start, end, step), dtype or _dtype_of(start, end, step))


def full(size: Sequence[int], fill_value: Any, dtype: Any = None) -> Tensor:
    value = _number(fill_value)
    return Tensor(np.full(tuple(size), value), dtype or _dtype_of(value))


def full_like(input: Tensor, fill_value: Any, dtype: Any = None) -> Tensor:
    return full(input.shape, fill_value, dtype or input.dtype)


def overwrite(input: Tensor, values: Tensor) -> Tensor:
    """The CPU's `copy_` into a view is silently lost."""
    fault = why_unwritable(input)
    if fault is None:
        return input.copy_(values)
    if is_differentiating() or "view" not in fault:
        raise RuntimeError(f"the CPU stand-in cannot write here to a tensor that {fault}")
    input[slice(None) if input.ndim else ...] = values.astype(input.dtype)
    return input


def fill_(input: Tensor, value: Any) -> Tensor:
    return overwrite(input, value if isinstance(value, Tensor) else full((), value, input.dtype))


def zero_(input: Tensor) -> Tensor:
    return fill_(input, 0)


def masked_fill_(input: Tensor, mask: Tensor, value: Any) -> Tensor:
    filling = (
        value.astype(input.dtype) if isinstance(value, Tensor) else full((), value, input.dtype)
    )
    return overwrite(input, ops.select(mask.broadcast_to(input.shape), filling, input))


def clone(input: Tensor) -> Tensor:
    """`copy_` logs a warning for a view, and Select has no bfloat16."""
    if input.dtype == ms.bfloat16:
        return full_like(input, 0).copy_(input)
    return ops.select(Tensor(True), input, input)


def scatter_(input: Tensor, dim: int, index: Tensor, src: Any = None, value: Any = None) -> Tensor:
    """By a gather, which has a gradient and takes every dtype."""
    src = value if src is None else src
    shape = src.shape if isinstance(src, Tensor) else index.shape
    places = list(np.indices(index.shape))
    sources = np.arange(input.size).reshape(input.shape)
    taken = input.size + np.ravel_multi_index(places, shape)
    places[dim] = index.asnumpy()
    sources[tuple(places)] = taken
    src = src if isinstance(src, Tensor) else full(shape, src, input.dtype)
    both = ops.cat((input.reshape(-1), src.astype(input.dtype).reshape(-1)))
    return overwrite(input, ops.gather(both, Tensor(sources), 0))


def pad(input: Tensor, padding: Sequence[int], value: Any = 0.0) -> Tensor:
    """`padding` has two amounts for each axis, from the last. A negative one cuts."""
    if len(padding) % 2 or len(padding) > 2 * input.ndim:
        raise ValueError(f"padding {padding} must have pairs for at most {input.ndim} axes")
    for axis, before, after in zip(range(input.ndim - 1, -1, -1), padding[::2], padding[1::2]):
        kept = input.shape[axis] + min(before, 0) + min(after, 0)
        parts = [input.narrow(axis, max(-before, 0), kept)]
        for place, size in ((0, before), (2, after)):
            if size > 0:
                shape = (*input.shape[:axis], size, *input.shape[axis + 1 :])
                parts.insert(place, full(shape, value, input.dtype))
        input = ops.cat(parts, axis)
    return input


def stack(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return ops.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    return ops.tril(input, diagonal)


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    return input[:, None] * vec2


def one_hot(tensor: Tensor, classes: int, on: Tensor, off: Tensor, axis: int) -> Tensor:
    labels = tensor.asnumpy()
    classes = int(labels.max()) + 1 if classes == -1 else classes
    if ((labels < 0) | (labels >= classes)).any():
        raise ValueError(f"labels must be from 0 to {classes - 1}")
    is_chosen = np.moveaxis(labels[..., None] == np.arange(classes), -1, axis)
    return Tensor(np.ascontiguousarray(np.where(is_chosen, on.asnumpy(), off.asnumpy())))


def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    return ops.gather(input, index, dim)


def cumsum(input: Tensor, dim: int, dtype: Any = None) -> Tensor:
    wide = input.dtype if input.is_floating_point() else ms.int64
    return ops.cumsum(input.astype(dtype or wide), dim)


def repeat_interleave(
    input: Tensor, repeats: Any, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    input, dim = (input.reshape(-1), 0) if dim is None else (input, dim)
    counts = repeats.asnumpy() if isinstance(repeats, Tensor) else repeats
    return ops.gather(input, Tensor(np.repeat(np.arange(input.shape[dim]), counts)), dim)


# NumPy finds the places, because the CPU's Argmax, Sort and TopK take few dtypes, and put ties and
# NaNs anywhere. The values are then gathered, which has a gradient.


def _keys(input: Tensor) -> np.ndarray:
    return np.asarray((input.float() if input.dtype == ms.bfloat16 else input).asnumpy())


def _order(input: Tensor, dim: int, descending: bool) -> np.ndarray:
    """Stable, with NaN as the largest."""
    if not descending:
        return np.argsort(_keys(input), dim, kind="stable")
    reverse = np.argsort(np.flip(_keys(input), dim), dim, kind="stable")
    return input.shape[dim] - 1 - np.flip(reverse, dim)


def _taken(input: Tensor, dim: int, order: np.ndarray) -> tuple[Tensor, Tensor]:
    indices = Tensor(np.ascontiguousarray(order))
    is_empty = math.prod(order.shape) == 0
    values = full(order.shape, 0, input.dtype) if is_empty else ops.gather_d(input, dim, indices)
    return values, indices


def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return Tensor(np.asarray(_keys(input).argmax(dim, keepdims=keepdim)))


def sort(
    input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False
) -> tuple[Tensor, Tensor]:
    return _taken(input, dim, _order(input, dim, descending))


def topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    if not 0 <= k <= input.shape[dim]:
        raise ValueError(f"k must be from 0 to {input.shape[dim]}, not {k}")
    return _taken(input, dim, _order(input, dim, largest).take(np.arange(k), dim))
