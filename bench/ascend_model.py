"""Ceilings of the Ascend kernels on a model of an Atlas A2. Nothing here is a measurement.

The emulator runs each kernel and adds up how long its instructions keep each pipe busy, by
tests/emulators/ascend/include/costs.h. A kernel takes at least as long as its busiest pipe, as its
traffic through L2, and as its tensors' way through memory. Latencies and stalls cost nothing here,
so a chip will be slower. Run it from the repository's root: `python -m bench.ascend_model`.
"""

from __future__ import annotations

import argparse
import ctypes
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mindspore_fused._catalog import OPS
from mindspore_fused._entry_points import EntryPoints
from mindspore_fused._probes import calls
from tests.builds import built
from tests.raw import InProcess

# Assumptions about the chip, a 910B3. The two bandwidths are the examples in CANN's tuning guide.
HERTZ, CUBE_CORES, MEMORY_BYTES_PER_S, L2_BYTES_PER_S = 1.8e9, 20, 1.6e12, 7e12
CUBE_FLOPS_PER_CYCLE = 2 * 16**3

# As in tests/emulators/ascend/include/machine.h.
PIPES = ("S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX")
_COUNTS = (*PIPES, "vector_instructions", "scalar_stalls", "global_bytes")
_TALLY = np.dtype([(name, np.int64) for name in _COUNTS])
_TALLIES = np.dtype([("least_cycles", np.int64), ("cores", _TALLY, (48, 3))])


class Case(NamedTuple):
    """With fewer cube cores than the chip has, it gets their share of the bandwidths."""

    op: str
    shape: tuple[int, ...]
    options: dict[str, Any] = {}  # noqa: RUF012
    cube_cores: int = CUBE_CORES


CASES = {
    "layer_norm": Case("layer_norm", (5120, 768)),
    "layer_norm 4096": Case("layer_norm", (640, 4096)),
    "residual_layer_norm": Case("residual_layer_norm", (5120, 768)),
    "gelu erf": Case("gelu", (1280, 3072)),
    "gelu tanh": Case("gelu", (1280, 3072), {"approximate": "tanh"}),
    "bias_gelu erf": Case("bias_gelu", (1280, 3072)),
    "attention 128": Case("attention", (1, 1, 2048, 128), cube_cores=1),
    "attention 64": Case("attention", (1, 1, 2048, 64), cube_cores=1),
}


class Estimate(NamedTuple):
    cycles: dict[
        str, int
    ]  # For each pipe, on the core where it is busiest; then "L2" and "memory".
    vector_instructions: int
    scalar_stalls: int
    ceiling: float  # A share of `peak`.
    peak: str

    @property
    def bound(self) -> str:
        return max(self.cycles, key=self.cycles.__getitem__)


def _estimate(tallies: np.ndarray, amount: float, unit: str, cube_cores: int) -> Estimate:
    cores, share = tallies["cores"], cube_cores / CUBE_CORES
    cycles = {pipe: int(cores[pipe].max()) for pipe in PIPES[1:]}
    cycles["L2"] = round(cores["global_bytes"].sum() / (share * L2_BYTES_PER_S) * HERTZ)
    if unit == "GB":
        ideal, peak = amount * 1e9 / (share * MEMORY_BYTES_PER_S) * HERTZ, "memory speed"
        cycles["memory"] = round(ideal)
    else:
        ideal, peak = amount * 1e9 / (cube_cores * CUBE_FLOPS_PER_CYCLE), "the cube's peak"
    least = max(int(tallies["least_cycles"]), cycles["L2"], ideal)
    counts = (int(cores[name].max()) for name in ("vector_instructions", "scalar_stalls"))
    return Estimate(cycles, *counts, ideal / least, peak)


def estimates(case: Case, dtype: str = "float16") -> Iterator[Estimate]:
    """Of the forward pass, then of the backward one."""
    library = ctypes.CDLL(str(built("msf_ascend_emulated")))
    op = OPS[case.op]

    def emulate(cube_cores: int) -> None:
        library.Emulate(cube_cores, ctypes.c_int64(2**62))

    def take_tallies() -> np.ndarray:
        tallies = np.zeros((), _TALLIES)
        library.TakeTallies(ctypes.c_void_p(tallies.ctypes.data))
        return tallies

    item_size = np.dtype(dtype).itemsize
    (forward, unit), (both, _) = (
        op.work([case.shape], item_size, with_backward, size=case.shape, **case.options)
        for with_backward in (False, True)
    )
    passes = calls(InProcess(EntryPoints(library)), op.sample(case.shape, **case.options), dtype)
    for amount in (forward, both - forward):
        take_tallies()
        emulate(case.cube_cores)
        try:
            next(passes)
        finally:
            emulate(24)  # The emulator's own choice.
        yield _estimate(take_tallies(), amount, unit, case.cube_cores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="the start of the cases' names")
    parser.add_argument("--forward", action="store_true", help="leave out the backward passes")
    args = parser.parse_args()
    print("A MODEL, NOT A MEASUREMENT: float16 on an Atlas A2, from the manual's throughputs.")
    print(
        f"Assumed: {HERTZ / 1e9} GHz, {CUBE_CORES} cube and {2 * CUBE_CORES} vector cores,", end=""
    )
    print(f" memory {MEMORY_BYTES_PER_S / 1e12} TB/s, L2 {L2_BYTES_PER_S / 1e12} TB/s, no latency.")
    print("Cycles, vector instructions and scalar stalls are those of the busiest core.\n")
    columns = (*PIPES[1:], "L2", "memory")
    headings = "".join(f"{name:>9}" for name in (*columns, "V instr.", "stalls", "bound"))
    print(f"{'':29}{headings}  ceiling")
    for name, case in CASES.items():
        if not name.startswith(args.only):
            continue
        directions = ["forward"] if args.forward else ["forward", "backward"]
        for direction, found in zip(directions, estimates(case)):
            cells = [found.cycles.get(column) or "-" for column in columns]
            cells += [found.vector_instructions, found.scalar_stalls, found.bound]
            row = "".join(f"{cell:>9}" for cell in cells)
            print(f"{name:20}{direction:9}{row}  {found.ceiling:.0%} of {found.peak}", flush=True)


if __name__ == "__main__":
    main()
