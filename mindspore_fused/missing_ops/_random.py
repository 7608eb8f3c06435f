"""Stand-ins that draw numbers. Each has its primitive's arguments.

A primitive gets the seed and the offset of a `mindspore.Generator`. The CPU's random ops take no
such state, so NumPy draws from it, and `mindspore.manual_seed` repeats the numbers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor

from mindspore_fused.missing_ops._tensors import overwrite


def _generator(seed: Tensor, offset: Tensor) -> np.random.Generator:
    state = [int(part.asnumpy()) for part in (seed, offset)]
    if isinstance(
        offset, ms.Parameter
    ):  # MindSpore 2.7 hands over its own, and leaves it as it was.
        offset.set_data(Tensor(state[1] + 4))
    return np.random.default_rng([part % 2**64 for part in state])


def randn(
    shape: Sequence[int], seed: Tensor, offset: Tensor, dtype: Any = None, device: Any = None
) -> Tensor:
    return Tensor(_generator(seed, offset).standard_normal(shape, np.float32), dtype or ms.float32)


def rand(
    shape: Sequence[int], seed: Tensor, offset: Tensor, dtype: Any = None, device: Any = None
) -> Tensor:
    steps = {ms.float16: 2**11, ms.bfloat16: 2**8}.get(dtype, 2**24)  # None rounds up to 1.
    drawn = _generator(seed, offset).integers(steps, size=shape, dtype=np.int32)
    return Tensor(np.asarray(drawn / np.float32(steps)), dtype or ms.float32)


def normal_(input: Tensor, mean: Any, std: Any, seed: Tensor, offset: Tensor) -> Tensor:
    return overwrite(input, randn(input.shape, seed, offset) * std + mean)


def uniform_(input: Tensor, from_: Any, to: Any, seed: Tensor, offset: Tensor) -> Tensor:
    return overwrite(input, rand(input.shape, seed, offset) * (to - from_) + from_)


def dropout(
    input: Tensor, p: float, training: bool, inplace: bool, seed: Tensor, offset: Tensor
) -> Tensor:
    if not 0 <= p <= 1:
        raise ValueError(f"p must be from 0 to 1, not {p}")
    if not training or p == 0:
        return input
    is_kept = _generator(seed, offset).random(input.shape, np.float32) >= p
    dropped = input * Tensor(is_kept * np.float32(1 / (1 - p) if p < 1 else 0), input.dtype)
    return overwrite(input, dropped) if inplace else dropped


def multinomial(
    input: Tensor, num_samples: int, replacement: bool, seed: Tensor, offset: Tensor
) -> Tensor:
    generator, weights = _generator(seed, offset), input.float().asnumpy().astype(np.float64)
    if input.ndim not in (1, 2):
        raise ValueError(f"input must have one or two dimensions, but has shape {input.shape}")
    if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any(-1).all()):
        raise ValueError("input must be finite and not negative, with a positive sum in each row")
    if replacement:
        rows = np.atleast_2d(weights)
        drawn = np.array([generator.choice(len(w), num_samples, p=w / w.sum()) for w in rows])
        return Tensor(drawn.reshape(*input.shape[:-1], num_samples))
    if num_samples > input.shape[-1]:
        raise ValueError(f"{num_samples} samples of {input.shape[-1]} classes need replacement")
    # The classes that arrive first, when each waits an exponential time at its weight's rate.
    rates = weights / generator.standard_exponential(weights.shape)
    return Tensor(np.ascontiguousarray(np.argsort(-rates, kind="stable")[..., :num_samples]))
