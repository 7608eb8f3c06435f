"""Measures a workload in a process of its own.

On CPU MindSpore keeps memory for each shape that its ops have seen: over 20 GB for the standard
workloads together.
"""

from __future__ import annotations

import math
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import msgspec

from mindspore_fused._runtime import machine
from mindspore_fused.benchmark.contest import Contest, case_of
from mindspore_fused.benchmark.results import Result
from mindspore_fused.benchmark.torch_side import TorchSide
from mindspore_fused.benchmark.workloads import Workload

_LARGE = 2_000_000  # Values. Less is not worth the seconds that a process takes to start.


def is_large(workload: Workload) -> bool:
    return sum(math.prod(s) for shapes in workload.shapes().values() for s in shapes) > _LARGE


def measure(workload: Workload, sides: Sequence[str], rounds: int) -> Result:
    with tempfile.NamedTemporaryFile() as reply:
        command = [sys.executable, "-m", __name__, reply.name]
        status = subprocess.run(command, input=pickle.dumps((workload, sides, rounds))).returncode
        if saved := reply.read():
            return msgspec.json.decode(saved, type=Result)
    cause = "was killed, as for want of memory" if status == -9 else f"ended with status {status}"
    faults = dict.fromkeys([s for s in sides if not s.startswith("vendor")], f"its process {cause}")
    return Result(**msgspec.structs.asdict(case_of(workload)), seconds={}, faults=faults)


def _serve(reply: Path) -> None:
    workload, sides, rounds = pickle.load(sys.stdin.buffer)
    threads = int(machine.describe()["threads"])
    with TorchSide(threads) if "pytorch" in sides else nullcontext() as torch:
        reply.write_bytes(msgspec.json.encode(Contest(workload).measure(sides, rounds, torch)))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
