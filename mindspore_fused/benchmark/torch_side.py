"""Drives torch_worker.py."""

from __future__ import annotations

import importlib.util
import os
import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any, Callable

import numpy as np

from mindspore_fused.benchmark.workloads import Workload

# MindSpore's pool keeps its memory. Without these, page faults would count against PyTorch.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def is_installed() -> bool:
    return importlib.util.find_spec("torch") is not None


class TorchSide:
    """A context manager for the worker's process."""

    def __init__(self, threads: int) -> None:
        command = [sys.executable, str(Path(__file__).with_name("torch_worker.py"))]
        pipe, environment = subprocess.PIPE, {**os.environ, **KEEP_MEMORY}
        self._process: Any = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment)
        self.version: str = self._ask("version", threads)

    def __enter__(self) -> TorchSide:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.communicate()

    def _ask(self, method: str, *args: Any) -> Any:
        try:
            pickle.dump((method, args), self._process.stdin)
            self._process.stdin.flush()
            reply = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            raise RuntimeError("PyTorch's process has ended") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def with_function(
        self,
        make: Callable[..., Any],
        options: dict[str, Any],
        sets: list[Any],
        dtype: str = "float32",
        backward: bool = False,
        is_update: bool = False,
    ) -> TorchSide:
        """`make(torch, **options)` runs in the worker, so its module must not import MindSpore."""
        self._ask("load", make, options, sets, dtype, backward, is_update)
        return self

    def with_workload(self, workload: Workload, sets: list[Any]) -> TorchSide:
        assert workload.declared.pytorch is not None
        call = (workload.dtype, workload.backward, workload.forward.is_update)
        return self.with_function(workload.declared.pytorch, workload.options, sets, *call)

    def first_results(self) -> list[np.ndarray]:
        return list(self._ask("first_results"))

    def seconds_per_call(self, count: int) -> float:
        return float(self._ask("seconds_per_call", count))
