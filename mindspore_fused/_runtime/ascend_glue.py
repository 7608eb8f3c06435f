"""Compiles csrc/ascend/glue against the MindSpore that is running, and makes its graph ops."""

from __future__ import annotations

import fcntl
from functools import cache
from pathlib import Path
from typing import Any

from mindspore import ops

from mindspore_fused._runtime.aot import declare_writes

_KERNEL_REGISTRIES = {"CPU": "-lmindspore_cpu", "Ascend": "-lmindspore_ops_ascend"}


def builder(sources: Path, build: Path, device: str) -> ops.CustomOpBuilder:
    return ops.CustomOpBuilder(
        "msf_ascend_glue",
        [str(sources / "ascend" / "glue" / name) for name in ("eager.cpp", "graph.cpp")],
        backend=device,
        include_paths=[str(sources)],
        # MindSpore's headers would bury an error under their warnings. CUSTOM_ASCEND_OP only makes
        # them include CANN's, which the glue has no use for.
        cflags="-w" if device == "CPU" else "-w -DMSF_FOR_NPU -UCUSTOM_ASCEND_OP",
        ldflags=_KERNEL_REGISTRIES[device],
        build_dir=str(build),
    )


@cache
def load(sources: Path, build: Path, device: str) -> Any:
    """The first call with a `build` folder takes a minute or two."""
    build.mkdir(parents=True, exist_ok=True)
    with (build / "msf.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The workers of a job all arrive at once.
        # What `load` returns is a proxy, which in GRAPH_MODE hides the module's functions.
        return builder(sources, build, device).load().so_module


@cache
def graph_op(glue: Any, targets: int, sources: int) -> ops.Primitive:
    """Takes a plan, that many tensors to write, and that many to read.

    Each is an argument by itself, so each count needs an op. Ascend would hand the kernel a tuple
    as one argument without memory, and no graph orders a write to a Parameter inside one.
    """
    op = ops.Primitive(glue.define_op(targets, sources))
    if targets:
        declare_writes(op, [False, *[True] * targets, *[False] * sources])
    return op
