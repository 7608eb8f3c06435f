"""Times other people's models in eager mode: stock and fused, with and without launch_blocking.

Needs `pip install ".[models]"`.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any, Callable

import mindspore as ms
import numpy as np

import mindspore_fused as msf

MODELS = ("vit_b_32_224", "swin_tiny", "convnext_tiny")
IMAGES = (2, 3, 224, 224)
SIDES = {  # Whether it is fused, and whether it is blocking.
    "stock": (False, False),
    "stock, blocking": (False, True),
    "fused": (True, False),
    "fused, blocking": (True, True),
}


@functools.cache
def steps(name: str, is_fused: bool, is_blocking: bool) -> list[Callable[[], Any]]:
    """Forward, and with backward. Each waits for its last result."""
    from mindcv.models import create_model

    if is_blocking:
        ms.runtime.launch_blocking()
    model, images = create_model(name), ms.ops.randn(*IMAGES)
    if is_fused:
        msf.fuse(model)
    gradients = ms.grad(lambda: model(images).sum(), None, model.trainable_params())
    return [lambda: model(images).asnumpy(), lambda: [g.asnumpy() for g in gradients()]]


def seconds(*side: Any) -> list[float]:
    found = []
    for step in steps(*side):
        start = time.perf_counter()
        step()
        found.append(time.perf_counter() - start)
    return found


def measure(name: str, rounds: int) -> None:
    with ExitStack() as stack:  # A process for each side, since blocking cannot be turned off.
        spawn = multiprocessing.get_context("spawn")
        sides = [(stack.enter_context(ProcessPoolExecutor(1, spawn)), s) for s in SIDES.values()]
        turns = [
            [process.submit(seconds, name, *side).result() for process, side in sides]
            for _ in range(1 + rounds)
        ]
    print(f"{name}: median ms, forward and with backward")
    for side, (forward, both) in zip(SIDES, 1000 * np.median(turns[1:], axis=0)):
        print(f"  {side:18}{forward:8.0f}{both:8.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="mindcv's names")
    parser.add_argument("--rounds", type=int, default=7, help="timings of each side")
    arguments = parser.parse_args()
    for model_name in arguments.models:
        measure(model_name, arguments.rounds)
