"""Times FusedOptimizer beside PyTorch's fused AdamW, each side in a process of its own."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any, Callable

import mindspore as ms
import numpy as np

import mindspore_fused as msf
from mindspore_fused._catalog._op import Size, list_shapes
from mindspore_fused._catalog.step import EMA_RATE, TIMED, pytorch_step, timed_name
from mindspore_fused._probes import relative_error
from mindspore_fused._runtime import machine
from mindspore_fused.benchmark.torch_side import KEEP_MEMORY

SIDES = ("PyTorch", "compiled", "eager")
STEPS = 4  # In one timing.
Side = tuple[Callable[[], Any], Any]  # A step, and the tensors that it moves last.

_step: Callable[[], Any]


def on_pytorch(weights: list[np.ndarray], grads: list[np.ndarray], is_whole: bool) -> Side:
    import torch

    torch.set_num_threads(int(machine.describe()["threads"]))
    params, given, shadows = ([*map(torch.tensor, t)] for t in (weights, grads, weights))
    step = pytorch_step(torch, params, given, shadows if is_whole else None)
    return step, shadows if is_whole else params


def on_mindspore(
    weights: list[np.ndarray], grads: list[np.ndarray], is_whole: bool, side: str
) -> Side:
    model = ms.nn.Cell()
    for i, values in enumerate(weights):
        setattr(model, f"w{i}", ms.Parameter(ms.Tensor(values.copy()), f"w{i}"))
    ema = msf.nn.EMA(model, 1 - EMA_RATE, None, 1, warmup=None) if is_whole else None
    adamw = ms.mint.optim.AdamW(model.trainable_params())
    fused = msf.nn.FusedOptimizer(adamw, clip_norm=1.0 if is_whole else None, ema=ema)
    # In a train step the gradients are in the graph already, and are no arguments of a call.
    given = tuple(ms.Parameter(ms.Tensor(g), f"g{i}") for i, g in enumerate(grads))
    last = fused.parameters[-1]

    def step() -> Any:
        fused(given)
        return last

    run = ms.jit(step) if side == "compiled" else step
    return lambda: run().asnumpy(), ema.ema_params if ema else fused.parameters


def first_changes(side: str, size: Size, is_whole: bool) -> list[np.ndarray]:
    """What two steps do to the weights, or to their average."""
    global _step
    rng = np.random.default_rng(0)
    shapes = list_shapes(size)
    weights = [rng.standard_normal(s, np.float32) / 1000 for s in shapes]
    # Within the limit, or PyTorch, which clips in place, would change them. Both still multiply.
    grads = [rng.standard_normal(s, np.float32) / 10_000 for s in shapes]
    given = (weights, grads, is_whole)
    _step, moved = on_pytorch(*given) if side == "PyTorch" else on_mindspore(*given, side)
    _step(), _step()
    return [tensor.numpy() - before for tensor, before in zip(moved, weights)]


def seconds_per_step() -> float:
    time.sleep(0.1)  # The last side's threads stop spinning meanwhile.
    _step()
    start = time.perf_counter()
    for _ in range(STEPS):
        _step()
    return (time.perf_counter() - start) / STEPS


def measure(size: Size, is_whole: bool, rounds: int) -> None:
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        processes, want = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in SIDES], None
        for side, process in zip(SIDES, processes):
            got = process.submit(first_changes, side, size, is_whole).result()
            want = want or got
            if not (error := max(map(relative_error, got, want))) < 1e-3:
                raise SystemExit(f"{side} differs from PyTorch by {error:.1e}")
        turns = [[p.submit(seconds_per_step).result() for p in processes] for _ in range(rounds)]
    seconds = np.array(turns).T
    print(f"{timed_name(size, is_whole)}: median ms, and speed over PyTorch, with its quartiles")
    for side, own in zip(SIDES, seconds):
        low, ratio, high = np.quantile(seconds[0] / own, (0.25, 0.5, 0.75))
        print(f"  {side:10}{1000 * np.median(own):7.1f}{ratio:6.2f}x ({low:.2f} to {high:.2f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="timings of each side")
    arguments, facts = parser.parse_args(), machine.describe()
    print(f"{facts['processor']}, {facts['threads']} threads, {facts['backend']}")
    os.environ.update(KEEP_MEMORY)
    for timed in TIMED:
        measure(*timed, arguments.rounds)
