"""What this process would run on, for reports."""

from __future__ import annotations

import os
import platform
import re
from importlib import metadata
from pathlib import Path

import mindspore as ms
import numpy as np

from mindspore_fused._catalog import SIGNATURES
from mindspore_fused._runtime import cpu, devices, settings
from mindspore_fused._runtime.backend import Backend
from mindspore_fused._runtime.choice import policy
from mindspore_fused._runtime.cpu_quota import cpu_quota
from mindspore_fused._runtime.libraries import Unavailable
from mindspore_fused._runtime.private_apis import pynative_executor


def backend_in_use() -> Backend | None:
    found = devices.backend_for(devices.current_device())
    return found if isinstance(found, Backend) and policy() != "fallback" else None


def _processor() -> dict[str, str]:
    """A virtual machine gives several generations one name, so their numbers go with it."""
    facts = dict(re.findall(r"^(.*?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    numbers = ("cpu family", "model", "CPU implementer", "CPU part")  # On x86, and on Arm.
    return {
        "processor": facts.get("model name", platform.machine()),
        "processor_model": ", ".join(f"{name} {facts[name]}" for name in numbers if name in facts),
    }


def _version() -> str:
    try:
        return metadata.version("mindspore-fused")
    except metadata.PackageNotFoundError:
        return "not installed"


def describe() -> dict[str, str]:
    backend, cpus = backend_in_use(), len(os.sched_getaffinity(0))
    return {
        "mindspore_fused": _version(),
        "mindspore": ms.__version__,
        "numpy": np.__version__,
        "python": platform.python_version(),
        **_processor(),
        "threads": str(settings.thread_count() or min(cpus, cpu_quota() or cpus)),
        "device": devices.current_device(),
        "backend": backend.name if backend else "fallback",
    }


def backends() -> dict[str, str]:
    """For each device, its kernels or why it has none."""
    found = {device: devices.backend_for(device) for device in devices.LOADERS}
    lines = {
        f"{device} kernels": f"none: {backend}"
        if isinstance(backend, Unavailable)
        else backend.name
        for device, backend in found.items()
    }
    for device, backend in found.items():
        if isinstance(backend, Backend) and (reason := backend.why_no_graphs()):
            lines[f"{device} kernels"] += f", for eager calls only: {reason}"
    if isinstance(found["CPU"], Backend):
        lines["CPU kernels"] += f" (this processor can run {', '.join(cpu.instruction_sets())})"
    return lines


def multiply_adds() -> int:
    """Keeps the CPU's vector units busy for some milliseconds, and returns the FLOPs."""
    backend = devices.backend_for("CPU")
    return backend.multiply_adds() if isinstance(backend, cpu.CpuBackend) else 0


def wait() -> None:
    """Returns once MindSpore's queues and the device have finished all that was launched."""
    pynative_executor.sync()


def launches() -> int:
    """How many kernels the current device has run."""
    backend = backend_in_use()
    return sum(map(backend.launches, filter(backend.has, SIGNATURES))) if backend else 0


def first_use_faults() -> list[str]:
    backend = backend_in_use()
    return backend.first_use.faults() if backend and backend.first_use else []
