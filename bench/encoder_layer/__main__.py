"""Times a BERT-base encoder layer: fused, stock, and on each of the peers that are installed."""

from __future__ import annotations

import argparse
import os
import time
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from case import Case
from sides import Process, Side

from mindspore_fused._probes import relative_error
from mindspore_fused._runtime import machine
from mindspore_fused.benchmark.torch_side import KEEP_MEMORY

CASES = [Case(2, 448), Case(1, 32), Case(3, 200, backward=True)]
PAUSE = 0.1  # In seconds. The last side's threads stop spinning meanwhile.


def peers(case: Case) -> list[Side]:
    """The first is the oracle."""
    found = [Side("PyTorch", "on_peers", "pytorch")]
    if not case.backward:
        found.append(Side("PyTorch, fast path", "on_peers", "pytorch", (True,)))
    for name, package, function in (
        ("ONNX Runtime", "onnxruntime", "onnx_runtime"),
        ("OpenVINO", "openvino", "openvino"),
    ):
        if not case.backward and find_spec("onnx") and find_spec(package):
            found.append(Side(name, "on_peers", function))
    if "avx512_bf16" in Path("/proc/cpuinfo").read_text():  # Elsewhere they only emulate it.
        found += [narrowed(side) for side in found if side.function != "onnx_runtime"]
    return found


def narrowed(side: Side) -> Side:
    return side._replace(name=f"{side.name}, bfloat16", is_narrow=True)


def ours() -> list[Side]:
    modes = ("compiled", "eager", "blocking")
    fused = [Side(f"fused, {mode}", "on_mindspore", "step", (mode,)) for mode in modes]
    stock = [Side(f"stock, {mode}", "on_mindspore", "step", (mode, False)) for mode in modes[1:]]
    return [*fused, *map(narrowed, fused[:2]), *stock]


def measure(case: Case, rounds: int, threads: int) -> None:
    sides = [*peers(case), *ours()]
    with ExitStack() as stack:
        processes, want = [stack.enter_context(Process()) for _ in sides], None
        for side, process in zip(sides, processes):
            got = process.first_results(side, case, threads)
            want = want or got
            error = max(map(relative_error, got, want))
            if len(got) != len(want) or not error < (3e-2 if side.is_narrow else 1e-3):
                raise SystemExit(f"{side.name} differs from PyTorch by {error:.1e}")
        seconds = np.array([[turn(process) for process in processes] for _ in range(rounds)]).T

    print(f"{case}: median ms, and speed over the fastest peer, with its quartiles")
    times = dict(zip(sides, seconds))
    for side, own in times.items():
        rivals = [p for p in peers(case) if p.is_narrow == side.is_narrow] or peers(case)
        fastest = min(rivals, key=lambda peer: np.median(times[peer]))
        low, ratio, high = np.quantile(times[fastest] / own, (0.25, 0.5, 0.75))
        spread = f"({low:.2f} to {high:.2f})"
        print(f"  {side.name:30}{1000 * np.median(own):7.1f}{ratio:6.2f}x {spread}")


def turn(process: Process) -> float:
    time.sleep(PAUSE)
    process.seconds_per_call()  # Warms its threads and the caches.
    return process.seconds_per_call()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="timings of each side")
    arguments, facts = parser.parse_args(), machine.describe()
    print(f"{facts['processor']}, {facts['threads']} threads, {facts['backend']}")
    if lacking := [name for name in ("onnx", "onnxruntime", "openvino") if not find_spec(name)]:
        print(f'Some peers are left out, for want of {", ".join(lacking)}: pip install ".[peers]"')
    os.environ.update(KEEP_MEMORY)
    for one in CASES:
        measure(one, arguments.rounds, int(facts["threads"]))
