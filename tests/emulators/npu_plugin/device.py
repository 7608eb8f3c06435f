"""The emulated NPU, from inside a process with `toolkit.environment()`. Importing selects it."""

import ctypes
import os
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import mindspore as ms
from mindspore.nn.cell import _pynative_executor

from mindspore_fused._runtime import ascend, ascend_glue, devices
from tests.processes import ROOT

ms.set_device("Ascend")
ms.set_context(mode=ms.GRAPH_MODE)  # The mode in which loading the glue can go wrong.

_HOME = Path(os.environ["ASCEND_HOME_PATH"])
_BUILD = _HOME.with_name("glue")
_glue = ascend_glue.load(ROOT / "csrc", _BUILD, "Ascend")
backend = devices.loaded["Ascend"] = ascend.AscendBackend(
    "ascend", Path(os.environ["EMULATED_KERNELS"]), _glue, _BUILD / "graphs_passed"
)
backend.library.Emulate(24, ctypes.c_int64(2**62))
backend.record_graphs(have_passed=True)
ms.set_context(mode=ms.PYNATIVE_MODE)

_take_log = ctypes.CDLL(str(_HOME / "lib64" / "libascendcl.so")).TakeLog
_take_log.restype = ctypes.c_char_p


def _events_after_queued_work():
    _pynative_executor.sync()
    return Counter(_take_log().decode().split())


@contextmanager
def events():
    """Yields a Counter, which holds what runtime.cpp logged in the block once it has ended."""
    seen = Counter()
    _events_after_queued_work()
    yield seen
    seen += _events_after_queued_work()
    seen -= _events_after_queued_work()  # Draining MindSpore's queues is not the caller's wait.


@contextmanager
def running(*kernels):
    """Proves that each of our kernels ran in the block."""
    _pynative_executor.sync()
    before = [backend.launches(name) for name in kernels]
    yield
    _pynative_executor.sync()
    for name, count in zip(kernels, before):
        assert backend.launches(name) > count, f"{name} did not run"
