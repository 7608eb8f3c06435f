"""The emulated GPU from inside a process that process.py has started. Importing this selects it."""

import ctypes
import os
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path

import mindspore as ms
from mindspore.nn.cell import _pynative_executor

from mindspore_fused._runtime import cuda, devices

ms.set_device("GPU")
backend = devices.loaded["GPU"] = cuda.CudaBackend("cuda", Path(os.environ["EMULATED_KERNELS"]))
backend.library.Emulate(int(os.environ["EMULATED_CAPABILITY"]), ctypes.c_int64(2**62))


@dataclass
class Traffic:
    """Calls of the CUDA runtime. As `Counter` in runtime.cpp."""

    uploads: int = 0
    downloads: int = 0
    device_copies: int = 0
    waits: int = 0  # For a stream, an event or the device, and in a blocking copy.
    stock_kernels: int = 0  # MindSpore's own, but not those of cuBLAS or cuDNN.


def _counters():
    values = (ctypes.c_int64 * len(fields(Traffic)))()
    ctypes.CDLL(None).ReadCounters(values)
    return list(values)


def _counters_after_queued_work():
    """Also how many waits it takes to drain MindSpore's queues, which are not the caller's."""
    _pynative_executor.sync()
    drained = _counters()
    _pynative_executor.sync()
    return drained, [again - once for once, again in zip(drained, _counters())]


@contextmanager
def traffic():
    """Yields a Traffic, which holds that of the block once it has ended."""
    seen = Traffic()
    before, _ = _counters_after_queued_work()
    yield seen
    after, of_draining = _counters_after_queued_work()
    for field, first, last, own in zip(fields(Traffic), before, after, of_draining):
        setattr(seen, field.name, last - first - 2 * own)


@contextmanager
def running(*kernels):
    """Proves that each of our kernels ran in the block."""
    _pynative_executor.sync()
    before = [backend.launches(name) for name in kernels]
    yield
    _pynative_executor.sync()
    for name, count in zip(kernels, before):
        assert backend.launches(name) > count, f"{name} did not run"
