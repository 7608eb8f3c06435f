"""When each CPU kernel of a call ran: from MindSpore's profiler, and from our direct calls."""

from __future__ import annotations

import re
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Callable, NamedTuple, Optional

from mindspore import Tensor

from mindspore_fused._runtime.private_apis import (
    DeviceProfiler,
    ProfilerInterface,
    address_of,
    pynative_executor,
)

InputShapes = tuple[Optional[tuple[int, ...]], ...]  # None for what is not a tensor.


class Span(NamedTuple):
    """One run of a kernel. Times are those of `time.time_ns`, which is MindSpore's clock too."""

    name: str
    start: int
    end: int
    shapes: InputShapes = ()  # Only of an `ops.Custom`, as its name does not tell its kernel.


class Timeline(NamedTuple):
    start: int
    end: int
    direct: list[Span]  # Named after their entry points.
    queued: list[Span]  # Named as "scope/Type-op3", or as "Type".


direct_calls: list[Span] | None = None  # A list while a call is recorded.
_in_use = threading.Lock()


def timed(name: str, arguments: Sequence[Any], launch: Callable[[], int | None]) -> int | None:
    """Makes a direct call, and notes it if its kernel ran."""
    for argument in arguments:
        if isinstance(argument, Tensor) and 0 not in argument.shape:
            address_of(argument)  # It waits for the queue, whose time is not this kernel's.
    start = time.time_ns()
    status = launch()
    if status == 0 and direct_calls is not None:
        direct_calls.append(Span(name, start, time.time_ns()))
    return status


@contextmanager
def reserved() -> Iterator[None]:
    """A process has one profiler, and to stop it discards what anyone else has recorded."""
    if ProfilerInterface.is_initialized:
        raise RuntimeError(
            "MindSpore's profiler is in use: leave its `with` block, or call its analyse(), first"
        )
    if not _in_use.acquire(blocking=False):
        raise RuntimeError("another profile is under way, and a process has only one profiler")
    try:
        yield
    finally:
        _in_use.release()


def finish(call: Callable[[], Any]) -> Any:
    """Returns once the kernels that `call` has queued have run."""
    try:
        result = call()
    except BaseException:
        with suppress(Exception):  # The first error is the one to show.
            pynative_executor.sync()
        raise
    pynative_executor.sync()
    return result


def of(call: Callable[[], Any]) -> Timeline:
    """Records one call. The profiler must be `reserved`, and the queue empty."""
    global direct_calls
    profiler = DeviceProfiler.get_instance("CPU")
    with tempfile.TemporaryDirectory() as folder:
        direct = direct_calls = []
        try:
            profiler.init(folder)
            profiler.step_profiling_enable(True)
            profiler.enable_op_time()
            start = time.time_ns()
            _result = finish(call)  # Freeing it is no part of the call.
            end = time.time_ns()
        finally:
            direct_calls = None
            profiler.stop()  # It writes the files, unless no kernel ran.
        return Timeline(start, end, direct, _with_shapes(_spans(Path(folder)), Path(folder)))


def _lines(folder: Path, pattern: str) -> list[str]:
    texts = [path.read_text("utf-8", "replace") for path in folder.glob(pattern)]
    return "".join(texts).splitlines()


def _spans(folder: Path) -> Iterator[Span]:
    """A line is "name;HostCpuOps;" and then "start_ns,milliseconds,thread " for each run."""
    for line in _lines(folder, "cpu_op_execute_timestamp_*.txt"):
        name, _, runs = line.rpartition(";HostCpuOps;")
        for run in runs.split() if name else ():
            start, milliseconds, _ = run.split(",")
            yield Span(name, int(start), int(start) + round(float(milliseconds) * 1e6))


def _with_shapes(spans: Iterator[Span], folder: Path) -> list[Span]:
    """A line is "Type;Type-op3;graph;input_1:[2, 3];input_2:NoShape;", written as a run ends."""
    shapes: defaultdict[str, list[InputShapes]] = defaultdict(list)
    for line in _lines(folder, "cpu_framework_*.txt"):
        if line.startswith("Custom;"):
            _, node, _, *inputs = line.rstrip(";").split(";")
            shapes[node].append(tuple(_shape(text.partition(":")[2]) for text in inputs))
    found, seen = [], Counter[str]()
    for span in sorted(spans, key=lambda span: span.end):
        node = span.name.rpartition("/")[2]
        if seen[node] < len(shapes[node]):
            span = span._replace(shapes=shapes[node][seen[node]])
        seen[node] += 1
        found.append(span)
    return found


def _shape(text: str) -> tuple[int, ...] | None:
    return tuple(map(int, re.findall(r"-?\d+", text))) if text.startswith("[") else None
