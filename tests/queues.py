"""Which tests run without the threads of MindSpore's eager queues.

A thread that waits for a queue spins. Once test workers fill the cores, each wait costs a time
slice, and eager code takes up to nine times the CPU. Turning the threads off lasts for the process,
so these tests come last, and a worker must take its tests in order.
"""

from functools import cache

import mindspore as ms
from mindspore.nn.cell import _pynative_executor

from tests.backends import BEST_CPU, Target

# Not `binding`, which is about how a call reaches MindSpore.
_SWEEPS = ("backend", "native_backend", "cpu_backend", "cpu_route", "route", "target")


def runs_without_queues(item):
    """A test of several backends keeps them on the best CPU one, whose calls go round them."""
    if item.get_closest_marker("with_queues"):
        return False
    if item.get_closest_marker("without_queues"):
        return True
    params = item.callspec.params if hasattr(item, "callspec") else {}
    swept = [params.get(name) for name in _SWEEPS]
    return any(isinstance(value, Target) and value is not BEST_CPU for value in swept)


@cache
def turn_off_queues():
    _pynative_executor.sync()
    ms._c_expression.disable_multi_thread()
