"""Makes Ctrl-C wait until an eager update is whole."""

from __future__ import annotations

import ctypes
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_sigaction = ctypes.CDLL(None).sigaction
_Action = ctypes.c_uint64 * 32  # Room for a struct sigaction.


@contextmanager
def uninterrupted() -> Iterator[None]:
    """The signal is delivered when the block ends. Python takes signals on its main thread."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    # MindSpore installs a handler of its own, which Python knows nothing of and would drop.
    action, received = _Action(), []
    _sigaction(signal.SIGINT, None, action)
    signal.signal(signal.SIGINT, lambda number, frame: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        _sigaction(signal.SIGINT, action, None)
        if received:
            signal.raise_signal(signal.SIGINT)
