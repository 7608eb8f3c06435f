"""Which backend serves each of MindSpore's devices."""

from __future__ import annotations

from typing import Callable

import mindspore as ms

from mindspore_fused._runtime import ascend, cpu, cuda
from mindspore_fused._runtime.backend import Backend
from mindspore_fused._runtime.libraries import Unavailable

LOADERS: dict[str, Callable[[], Backend]] = {
    "CPU": cpu.load,
    "GPU": cuda.load,
    "Ascend": ascend.load,
}

loaded: dict[str, Backend | Unavailable] = {}


def current_device() -> str:
    return str(ms.get_current_device().device_target)


def is_on_cpu() -> bool:
    return current_device() == "CPU"


def backend_for(device: str) -> Backend | Unavailable:
    if device not in loaded:
        try:
            if device not in LOADERS:
                raise Unavailable(f"there are no kernels for {device}")
            loaded[device] = LOADERS[device]()
        except Unavailable as cause:
            loaded[device] = cause
    return loaded[device]
