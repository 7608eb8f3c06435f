"""Which backend serves each of MindSpore's devices."""

from __future__ import annotations

from functools import cache
from typing import Callable

import mindspore as ms

from mindspore_fused._runtime import ascend, cpu, cuda
from mindspore_fused._runtime.backend import Backend
from mindspore_fused._runtime.libraries import Unavailable
from mindspore_fused._runtime.private_apis import ascend_chip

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


def is_on_ascend() -> bool:
    return current_device() == "Ascend"


def runs_vendor_ops() -> bool:
    """Ascend's chips before Atlas A2 lack some, and `mint` is not meant for GE."""
    if not is_on_ascend():
        return True
    is_old = ascend_chip() in ("ascend910", "ascend310p", "ascend310b")
    return not is_old and not ascend.is_compiling_for_ge()


@cache
def is_ampere_or_newer() -> bool:
    """Of the current GPU."""
    return bool(ms.hal.get_device_capability(ms.get_current_device().device_id)[0] >= 8)


def backend_for(device: str) -> Backend | Unavailable:
    if device not in loaded:
        try:
            if device not in LOADERS:
                raise Unavailable(f"there are no kernels for {device}")
            loaded[device] = LOADERS[device]()
        except Unavailable as cause:
            loaded[device] = cause
    return loaded[device]
