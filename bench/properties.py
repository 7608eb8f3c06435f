"""Ratios that should hold anywhere: eager costs, scaling, causal attention, 16 bits, denormals."""

from __future__ import annotations

import statistics
from dataclasses import replace
from functools import partial

import mindspore as ms
import numpy as np

import mindspore_fused as msf
from mindspore_fused._catalog import OPS
from mindspore_fused._runtime import devices
from mindspore_fused.benchmark import timing
from mindspore_fused.benchmark.contest import CALLS, Contest
from mindspore_fused.benchmark.mindspore_sides import MindSporeSide
from mindspore_fused.benchmark.workloads import STANDARD, Workload

Side = timing.Timer


def compare(name: str, a: Side, b: Side) -> None:
    rounds = [(timing.take_turn(a), timing.take_turn(b)) for _ in range(9)]
    first, second = (1000 * statistics.median(times) for times in zip(*rounds))
    print(f"  {name:48}{first:9.3f}{second:9.3f} ms{first / second:8.2f}", flush=True)


def side(workload: Workload, name: str = "fused compiled") -> Side:
    checked = Contest(workload).checked_side(name)
    if isinstance(checked, str):
        raise SystemExit(f"{workload.name}, {name}: {checked}")
    return checked.seconds_per_call


def of_size(op: str, values: int) -> Workload:
    """One tensor of a list, or else rows of 64."""
    usual = Workload(op, OPS[op].cases.quick[0].shape)
    if usual.forward.has_lists:
        return Workload(op, (1, values))
    return Workload(op, (*[1] * (len(usual.shape) - 2), values // 64, 64))


def eager_ema() -> None:
    values = np.ones((2, 1000, 1024), np.float32)
    shadows, params = ([ms.Parameter(row.copy()) for row in rows] for rows in values)

    def numpy_loop() -> None:
        for shadow, param in zip(shadows, params):
            shadow.set_data(ms.Tensor(0.999 * shadow.asnumpy() + 0.001 * param.asnumpy()))

    ours = partial(msf.ops.ema_update, shadows, params, 0.999)
    compare("1,000 tensors of 1,024", timing.timer(numpy_loop), timing.timer(ours))


def on_threads(threads: int, run: Side, count: int) -> float:
    library = devices.backend_for("CPU").library  # type: ignore[union-attr]
    library.SetThreadCount(threads)
    try:
        return run(count)
    finally:
        library.SetThreadCount(0)


def with_tiny_gradients(workload: Workload) -> Side:
    inputs = workload.inputs(0)
    if workload.op == "lars_update":
        inputs[1:] = [[t * np.float32(1e-40) for t in tensors] for tensors in inputs[1:]]
    else:
        inputs[-1] = inputs[-1] * np.float32(1e-40)
    return MindSporeSide("auto", True, workload, [inputs] * CALLS).seconds_per_call


def main() -> None:
    print("Eager EMA: a NumPy loop over ours")
    eager_ema()
    for values in (64, 100_032):
        print(f"Eager calls on {values:,} values: ours over stock")
        for workload in [of_size(name, values) for name, op in OPS.items() if op.stock]:
            compare(workload.name, side(workload, "fused eager"), side(workload, "stock eager"))

    print("Causal over full")
    full = Workload("attention", (1, 8, 2048, 64))
    for workload in (full, replace(full, backward=True)):
        compare(workload.name, side(replace(workload, options={"causal": True})), side(workload))

    gradients = [
        w for w in STANDARD if w.op in ("layer_norm", "bias_gelu", "attention") and w.backward
    ]
    updates = [Workload(op, ()) for op in ("ema_update", "lars_update")]
    sample = [*updates, *{w.op: w for w in reversed(gradients)}.values()]
    print("16 bits over float32")
    for workload in sample:
        wide = side(workload)
        for narrow in (replace(workload, dtype=dtype) for dtype in ("float16", "bfloat16")):
            compare(narrow.name, side(narrow), wide)
    print("Denormal gradients over normal ones")
    for workload in sample[1:]:
        compare(workload.name, with_tiny_gradients(workload), side(workload))

    print("Ten times the values, or the tensors, over one")
    for op, small, large in (
        ("ema_update", (1, 5_000_000), (1, 50_000_000)),
        ("ema_update", (100, 1024), (1000, 1024)),
        ("lars_update", (100, 1024), (1000, 1024)),
        ("layer_norm", (3584, 768), (35840, 768)),
    ):
        compare(Workload(op, large).name, side(Workload(op, large)), side(Workload(op, small)))

    print("One thread over all, for a single tensor or head")
    head = Workload("attention", (1, 1, 4096, 64))
    for workload in (Workload("lars_update", (1, 20_000_000)), head, replace(head, backward=True)):
        run = side(workload)
        compare(workload.name, partial(on_threads, 1, run), run)


if __name__ == "__main__":
    main()
