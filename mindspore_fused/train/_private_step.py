"""A differentially private train step: DP-SGD, with any optimizer."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from mindspore_fused._runtime import TensorSpec, leaf_for_rewriting, staged
from mindspore_fused.nn._state import FullPrecision, hold, require_whole_weights, state
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._accumulate import clip_and_accumulate
from mindspore_fused.ops._numbers import as_number
from mindspore_fused.ops._precision import cast, scalar_as
from mindspore_fused.ops._slices import row_of
from mindspore_fused.train._leaks import require_no_statistics, untrained_checksums
from mindspore_fused.train._private_mechanisms import (
    AdaGaussianRandom,
    AdaptiveClipping,
    FixedSettings,
    checked_bound,
)


@leaf_for_rewriting
class PrivateTrainOneStepCell(FixedSettings, FullPrecision, nn.TrainOneStepCell):
    """Clips each micro-batch's gradient to `norm_bound`, and steps on their noised mean.

    `network` returns the loss. Every input is cut along its first axis into `micro_batches`, or
    with None into single examples. `sens` scales the loss, and is undone before the bound applies.
    The mean loss that a call returns is exact, and so not private.
    """

    _settings = ("optimizer", "norm_bound", "sens", "micro_batches", "noise_mech", "clip_mech")

    def __init__(
        self,
        network: nn.Cell,
        optimizer: nn.Cell,
        norm_bound: float = 1.0,
        sens: float = 1.0,
        micro_batches: int | None = None,
        noise_mech: AdaGaussianRandom | None = None,
        clip_mech: AdaptiveClipping | None = None,
    ) -> None:
        bound, sens = checked_bound(norm_bound), check.divisor("sens", as_number(sens))
        count = None if micro_batches is None else check.count("micro_batches", micro_batches, 1)
        _require_mechanisms(bound, noise_mech, clip_mech)
        require_no_statistics(network)
        require_whole_weights("PrivateTrainOneStepCell")
        super().__init__(network, optimizer, sens)
        if noise_mech is None:
            noise_mech = AdaGaussianRandom(bound, 0.0, decay_policy=None)
        self.noise_mech, self.clip_mech = noise_mech, clip_mech
        if clip_mech is None:
            hold(self, _bound=Tensor(bound, ms.float32))
        else:
            self._bound = state("privacy.norm_bound", np.float32(bound))
        zeros = [(f"privacy.sum.{w.name}", np.zeros(w.shape, np.float32)) for w in self.weights]
        hold(
            self,
            _count=count,
            _sums=tuple(state(name, values) for name, values in zeros),
            # An optimizer divides by its own loss scale, so its gradients must carry that one.
            _loss_scale=getattr(optimizer, "loss_scale", 1.0),
            _workers=self.degree if self.reducer_flag else 1,
        )
        self._all_reduce = ops.AllReduce() if self.reducer_flag else None
        hold(self, _has_run=False, _is_built=True)

    def __call__(self, *inputs: Tensor) -> Tensor:
        if self._has_run:
            return super().__call__(*inputs)
        before = untrained_checksums(self.network, self.weights)
        loss = super().__call__(*inputs)
        after = untrained_checksums(self.network, self.weights)
        hold(self, _has_run=True)
        if written := [name for name in before if after.get(name) != before[name]]:
            self.noise_mech._ledger.void()
            warnings.warn(
                f"The network wrote to {', '.join(written)}. That gets no noise, and lets one "
                "example change the others' gradients, so epsilon is now infinite",
                stacklevel=2,
            )
        return loss

    def set_grad(self, requires_grad: bool = True) -> nn.Cell:
        """Each of stock's train cells calls this on the network that it wraps."""
        if requires_grad:
            raise TypeError(
                "a PrivateTrainOneStepCell steps its own optimizer, and a step round it would "
                "not be private. Use ms.Model(step), without optimizer or loss_fn"
            )
        return super().set_grad(False)

    @property
    def norm_bound(self) -> Tensor:
        """That of the next step, as a 0-d Tensor."""
        return self._bound * 1

    def epsilon(self, delta: float, sample_rate: float) -> float:
        """The privacy that all steps have spent, those of a loaded checkpoint included.

        It is for adding or removing one example, and assumes Poisson sampling: each example joins
        each batch independently, with probability `sample_rate`, in a random row. Rows that add
        nothing to the loss pad every batch to one size. Shuffled epochs are not such sampling.
        """
        delta, sample_rate = as_number(delta), as_number(sample_rate)
        if check.share("delta", delta) in (0, 1):
            raise ValueError(f"delta must be above 0 and below 1, not {delta}")
        return self.noise_mech._ledger.epsilon(delta, check.share("sample_rate", sample_rate))

    def construct(self, *inputs: Tensor) -> Tensor:
        count, size = _split(self, inputs)
        bound, multiplier = self.norm_bound, self.noise_mech.noise_multiplier
        limit = bound * self.sens
        means = self._accumulate(inputs, count, size, limit) / count

        self.noise_mech._ledger.record(self._joint(multiplier, count, size), count * size)
        scale = self._loss_scale / (self.sens * count)
        self.noise_mech._generator.add_to(self._sums, limit * multiplier, scale)
        if self.clip_mech is not None:
            share = self._over_workers(self.clip_mech._noised(row_of(means, 1)))
            ops.assign(self._bound, self.clip_mech._moved(bound, share))
        grads = self.grad_reducer(_for_each(_as_gradient, self._sums, self.weights))
        return ops.depend(ops.stop_gradient(row_of(means, 0)), self.optimizer(grads))

    def _accumulate(self, inputs: Sequence[Tensor], count: int, size: int, limit: Tensor) -> Tensor:
        """Fills the sums. Returns the total loss, and how many gradients were not clipped.

        They share a Tensor because the compiler warns of an unused item in a tuple with effects.
        """
        _for_each(_clear, self._sums)
        loss = unclipped = scalar_as(0.0, ms.float32)
        parts = _for_each(partial(_cut, count, size), inputs)
        # A graph would unroll a loop over a Python number, and hold each turn's code and memory.
        i = scalar_as(0, ms.int32)
        while i < count:
            part = _for_each(partial(_pick, i), parts)
            losses, grads = ms.value_and_grad(self._loss, None, self.weights, True)(part)
            norm = clip_and_accumulate(self._sums, grads, limit)
            loss, unclipped = loss + losses[1], unclipped + cast(norm <= limit, ms.float32)
            i = i + 1
        return ops.stack((loss, unclipped))

    def _loss(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The scaled one to differentiate, and the one to report."""
        outputs = self.network(*inputs)
        loss = cast(outputs[0] if isinstance(outputs, tuple) else outputs, ms.float32)
        return loss * self.sens, loss.mean()

    def _joint(self, multiplier: Tensor, count: int, size: int) -> Tensor:
        """The multiplier of one Gaussian mechanism that costs as much as the whole step."""
        # An example can turn the clipped gradient of its neighbours right round: twice the bound.
        own = multiplier if size == 1 else multiplier / 2
        if self.clip_mech is None:
            return own
        # It also moves the count of unclipped gradients by up to 1. Inverse squares add up.
        of_count = self.clip_mech._deviation * count
        return own * 0 if of_count == 0 else own / ops.sqrt(1 + ops.square(own / of_count))

    def _over_workers(self, share: Tensor) -> Tensor:
        if self._all_reduce is None:
            return share
        return self._all_reduce(share.reshape(1)).reshape(()) / self._workers


_for_each = ops.HyperMap()


def _clear(total: Parameter) -> Tensor:
    return ops.assign(total, ops.zeros_like(total))


def _cut(count: int, size: int, x: Tensor) -> Tensor:
    return x.reshape((count, size, *x.shape[1:]))


def _pick(i: Tensor, parts: Tensor) -> Tensor:
    return ops.gather(parts, i, 0)


def _as_gradient(total: Parameter, weight: Parameter) -> Tensor:
    return cast(total, weight.dtype)


@staged
def _split(step: PrivateTrainOneStepCell, inputs: Any) -> tuple[int, int]:
    """The count of micro-batches, and their size. Checks before anything is written."""
    require_no_statistics(step.network)
    if not inputs:
        raise TypeError("a private step needs a batch, and got no inputs")
    for i, x in enumerate(inputs):
        if not isinstance(x, (Tensor, TensorSpec)) or not x.shape:
            raise TypeError(f"input {i} must be a Tensor with a row for each example")
        if min(x.shape) < 0:
            raise ValueError(f"input {i} has a dynamic shape, and a private step needs static ones")
        if x.shape[0] != inputs[0].shape[0]:
            raise ValueError(f"input {i} has {x.shape[0]} rows, but input 0 {inputs[0].shape[0]}")
    rows = inputs[0].shape[0]
    if rows == 0:
        raise ValueError("the batch is empty: pad it with rows that add nothing to the loss")
    count = step._count or rows
    if rows % count:
        raise ValueError(f"a batch of {rows} rows does not divide into micro_batches={count}")
    return count, rows // count


def _require_mechanisms(bound: float, noise: Any, clip: Any) -> None:
    for name, given, kind in (
        ("noise_mech", noise, AdaGaussianRandom),
        ("clip_mech", clip, AdaptiveClipping),
    ):
        if given is not None and not isinstance(given, kind):
            raise TypeError(
                f"{name} must be a mindspore_fused.train.{kind.__name__} or None, "
                f"not {type(given).__name__}"
            )
    if noise is not None and np.float32(noise._bound) != np.float32(bound):
        raise ValueError(
            f"noise_mech has norm_bound={noise._bound}, but the cell {bound}. "
            "The noise must be made for the bound that clips"
        )
