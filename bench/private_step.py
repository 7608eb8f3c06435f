"""Times a private step's clipping, adding and noising beside the same in stock ops.

The tensors are ResNet-18's. The model's own passes and the optimizer are left out.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, ops

import mindspore_fused as msf
from mindspore_fused._catalog._op import list_shapes
from mindspore_fused._catalog.accumulate import CLIP_NORM, accumulated, stock_accumulate
from mindspore_fused._runtime import machine
from mindspore_fused.benchmark.contest import MODES
from mindspore_fused.benchmark.timing import take_turn, timer
from mindspore_fused.ops._noise import add_noise

MICRO_BATCHES = 16
DEVIATION = 0.01  # Small, so that the check sees the sums under the noise.
KEY, COUNTER = Tensor([1, 2], ms.int32), Tensor([0, 0], ms.int32)

_for_each, _standard_normal = ops.HyperMap(), ops.StandardNormal()


def _fused_add(sums: Any, grads: Any) -> Any:
    return msf.ops.clip_and_accumulate(sums, grads, CLIP_NORM)


def _fused_noise(sums: Any) -> None:
    add_noise(sums, KEY, COUNTER, DEVIATION, 1 / MICRO_BATCHES)


def _noise_one(total: Parameter) -> Any:
    noise = DEVIATION * _standard_normal(total.shape)
    return ops.assign(total, (total + noise) * (1 / MICRO_BATCHES))


def _stock_noise(sums: Any) -> Any:
    return _for_each(_noise_one, sums)


# For each kind: what it does for a micro-batch, and what once in a step.
KINDS = {"fused": (_fused_add, _fused_noise), "stock": (stock_accumulate(ms), _stock_noise)}


class Side:
    """Each micro-batch is a call, so that no compiler can reuse the norm of the last one."""

    def __init__(self, kind: str, mode: str, gradient: Sequence[np.ndarray]) -> None:
        sums = tuple(Parameter(np.zeros_like(g), f"s{i}") for i, g in enumerate(gradient))
        # In a train step the gradients are in the graph already, and are no arguments of a call.
        grads = tuple(Parameter(g.copy(), f"g{i}") for i, g in enumerate(gradient))
        (accumulate, noise), last = KINDS[kind], sums[-1]

        def add() -> Any:
            accumulate(sums, grads)
            return last

        def finish() -> Any:
            noise(sums)
            return last

        self.sums, self.name = sums, f"{kind} {mode}"
        self._add, self._finish = (
            map(ms.jit, (add, finish)) if mode == "compiled" else (add, finish)
        )

    def step(self) -> None:
        for _ in range(MICRO_BATCHES):
            self._add()
        self._finish().asnumpy()


def check(side: Side, gradient: Sequence[np.ndarray]) -> None:
    """The first step must leave the clipped gradient, and noise of the right size."""
    side.step()
    wide = [g.astype(np.float64) for g in gradient]
    clipped = accumulated(list(map(np.zeros_like, wide)), wide, CLIP_NORM)
    left = np.concatenate([(s.asnumpy() - c).ravel() for s, c in zip(side.sums, clipped)])
    if not abs((ratio := np.sqrt(np.mean(left**2)) * MICRO_BATCHES / DEVIATION) - 1) < 0.005:
        raise SystemExit(f"{side.name} is off by {ratio:.3f} times the noise that it should have")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="timings of each side")
    rounds, facts = parser.parse_args().rounds, machine.describe()
    print(f"{facts['processor']}, {facts['threads']} threads, {facts['backend']}")
    rng = np.random.default_rng(0)
    gradient = [rng.standard_normal(shape, np.float32) for shape in list_shapes("resnet18")]
    sides = [Side(kind, mode, gradient) for kind in KINDS for mode in MODES]
    for side in sides:
        check(side, gradient)
    turns = [[take_turn(timer(side.step)) for side in sides] for _ in range(rounds)]
    seconds = dict(zip([side.name for side in sides], np.array(turns).T))
    stock = min((seconds[f"stock {mode}"] for mode in MODES), key=np.median)
    values = sum(g.size for g in gradient)
    print(f"{len(gradient)} tensors, {values:,} values, {MICRO_BATCHES} micro-batches")
    print("Median ms, and share of the faster stock side's time, with its quartiles")
    for name, own in seconds.items():
        low, share, high = np.quantile(own / stock, (0.25, 0.5, 0.75))
        print(f"  {name:16}{1000 * np.median(own):8.1f}{share:7.3f} ({low:.3f} to {high:.3f})")


if __name__ == "__main__":
    with msf.use_backend("native"):
        main()
