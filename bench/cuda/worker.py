"""Runs the cases of one step for the supervisor, and stops at an error that may spoil the rest."""

from __future__ import annotations

import argparse
import traceback
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Callable

import without_mindspore  # noqa: F401

# isort: split
import speed
from supervisor import BEGUN, FAILED, PASSED, TOTAL
from torch_device import TorchDevice

from mindspore_fused._catalog import SAMPLES
from mindspore_fused._catalog.step import TIMED, timed_name
from mindspore_fused._probes import Mismatch, is_accepted, probe

Case = tuple[str, Callable[[], None]]


def checks(
    device: TorchDevice, step: str, ops: Sequence[str], dtypes: Sequence[str]
) -> Iterator[Case]:
    """Against float64. The large ones run many blocks at once, which no emulator does."""
    for dtype in dtypes:
        for op in map(SAMPLES.get, ops):
            for sample in op.large if step == "large" else (*op.variants, *op.edges):
                if is_accepted(device.entry_points, sample, dtype):
                    yield f"{sample} {dtype}", partial(probe, device, sample, dtype)


def timings(device: TorchDevice, ops: Sequence[str], dtypes: Sequence[str]) -> Iterator[Case]:
    table = speed.Table(device)
    for timed in speed.cases(device, ops, dtypes):
        yield timed.name, partial(table.add, timed)
    for size, is_whole in TIMED if "step" in ops and "float32" in dtypes else ():
        yield timed_name(size, is_whole), partial(table.add_step, size, is_whole)
    if "noise" in ops and "float32" in dtypes:
        yield "noise", table.add_noise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step")
    parser.add_argument("--library", type=Path)
    parser.add_argument("--device")
    parser.add_argument("--ops", nargs="+")
    parser.add_argument("--dtypes", nargs="+")
    parser.add_argument("--first", type=int, default=0)
    args = parser.parse_args()

    device = TorchDevice(args.library, args.device)
    if args.step == "speed":
        cases = list(timings(device, args.ops, args.dtypes))
    else:
        cases = list(checks(device, args.step, args.ops, args.dtypes))
    print(f"{TOTAL}{len(cases)}", flush=True)
    for name, run in cases[args.first :]:
        print(BEGUN + name, flush=True)
        try:
            run()
            device.wait()
        except Mismatch as mismatch:
            print(f"{FAILED}{mismatch}", flush=True)
        except Exception as error:
            traceback.print_exc(limit=-3)
            print(f"{FAILED}{error!r:.300}", flush=True)
            return
        else:
            print(PASSED, flush=True)


if __name__ == "__main__":
    main()
