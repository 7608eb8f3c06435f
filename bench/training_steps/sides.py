"""What runs in a side's own process, where it meets no other's threads, memory or settings."""

from __future__ import annotations

import atexit
import contextlib
import importlib
import io
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from cases import Case, Generated, Loaded

SIDES = {  # The first is the oracle.
    "pytorch": ("on_pytorch", {}),
    "stock": ("on_mindspore", {"is_fused": False, "is_blocking": True}),
    "fused": ("on_mindspore", {"is_fused": True, "is_blocking": True}),
    "fused, not blocking": ("on_mindspore", {"is_fused": True, "is_blocking": False}),
}
WARM_UPS = 2
PAUSE = 0.2  # In seconds. The last side's threads stop spinning meanwhile.


class Memory(NamedTuple):
    """In megabytes."""

    peak: float
    after_imports: float


_loaded: Loaded
_after_imports: float


def load(side: str, case: Case, threads: int) -> None:
    global _loaded, _after_imports
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])  # The same for every side.
    atexit.register(os._exit, 0)  # Else MindSpore prints an error for each Cell of a graph.
    name, options = SIDES[side]
    notes = io.StringIO()  # The libraries', and their progress bars.
    with contextlib.redirect_stdout(notes), contextlib.redirect_stderr(notes):
        module = importlib.import_module(name)
        if name == "on_mindspore":
            importlib.import_module("mindone.transformers" if case.head else "mindcv.models")
        _after_imports = _peak()
        _loaded = module.load(case, **options)


def warm_up() -> dict[str, np.ndarray]:
    """Returns what every side must agree on."""
    logits = _loaded.logits()
    logits = (logits[:, -1] if logits.ndim == 3 else logits).copy()
    before = _samples(_loaded.weights())
    results = [_loaded.run() for _ in range(WARM_UPS)]
    if isinstance(results[-1], Generated):
        return {"logits": logits, "tokens": np.array(results[-1].tokens)}
    found = {"logits": logits, "losses": np.array(results)}
    for owner, tensors in ("weights", _loaded.weights()), ("shadows", _loaded.shadows()):
        for kind, sample in _samples(tensors).items():
            found[f"changes of the {owner}' {kind}"] = sample - before[kind]
    return found


def check(side: str, got: dict[str, np.ndarray], want: dict[str, np.ndarray]) -> None:
    """Exits if a result's distance from PyTorch's is too large a share of the latter's norm."""
    for name, values in want.items():
        error = float(np.linalg.norm(got[name] - values) / np.linalg.norm(values))
        # A change is only some hundred times a weight's rounding.
        if not error <= {"logits": 1e-4, "losses": 1e-3, "tokens": 0}.get(name, 3e-2):
            raise SystemExit(f"{side}: the {name} differ from PyTorch's by {error:.1e}")


def seconds() -> float:
    time.sleep(PAUSE)
    start = time.perf_counter()
    result = _loaded.run()
    return result.seconds if isinstance(result, Generated) else time.perf_counter() - start


def memory() -> Memory:
    return Memory(_peak(), _after_imports)


def _samples(tensors: Iterable[np.ndarray]) -> dict[str, np.ndarray]:
    """A copy of all would raise the peak. Vectors are apart, because LARS treats them so."""
    found: dict[str, list[np.ndarray]] = {}
    for values in tensors:
        found.setdefault("matrices" if values.ndim > 1 else "vectors", []).append(
            values.flat[::101]
        )
    return {kind: np.concatenate(parts) for kind, parts in found.items()}


def _peak() -> float:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
