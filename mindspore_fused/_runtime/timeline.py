"""When each CPU kernel of a call ran: from MindSpore's profiler, and from our library's log."""

from __future__ import annotations

import tempfile
import threading
import time
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Callable, NamedTuple

from mindspore_fused._runtime import devices, machine
from mindspore_fused._runtime.backend import Backend
from mindspore_fused._runtime.private_apis import DeviceProfiler, ProfilerInterface


class Span(NamedTuple):
    """One run of a kernel. Times are those of `time.time_ns`, which is MindSpore's clock too."""

    name: str
    start: int
    end: int


class Timeline(NamedTuple):
    start: int
    end: int
    ours: list[Span]  # Named after their entry points.
    stock: list[Span]  # Named as "scope/Type-op3", or as "Type".


_in_use = threading.Lock()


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
            machine.wait()
        raise
    machine.wait()
    return result


def of(call: Callable[[], Any]) -> Timeline:
    """Records one call. The profiler must be `reserved`, and the queue empty."""
    profiler = DeviceProfiler.get_instance("CPU")
    # Under any backend choice, since compiled code keeps the one that it was compiled under.
    backend = devices.backend_for("CPU")
    library = backend.entry_points if isinstance(backend, Backend) else None
    with tempfile.TemporaryDirectory() as folder:
        try:
            if library:
                library.open_run_log()
            profiler.init(folder)
            profiler.step_profiling_enable(True)
            profiler.enable_op_time()
            start = time.time_ns()
            _result = finish(call)  # Freeing it is no part of the call.
            end = time.time_ns()
        finally:
            logged = library.close_run_log() if library else []
            profiler.stop()  # It writes the files, unless no kernel ran.
        profiled = list(_spans(Path(folder)))
    ours = [Span(name, *times) for name, _, *times in logged]
    queued = [span for span, (_, is_queued, *_) in zip(ours, logged) if is_queued]
    return Timeline(start, end, ours, without_wrappers(profiled, queued))


def _spans(folder: Path) -> Iterator[Span]:
    """A line is "name;HostCpuOps;" and then "start_ns,milliseconds,thread " for each run."""
    for path in folder.glob("cpu_op_execute_timestamp_*.txt"):
        for line in path.read_text("utf-8", "replace").splitlines():
            name, _, runs = line.rpartition(";HostCpuOps;")
            for run in runs.split() if name else ():
                start, milliseconds, _ = run.split(",")
                yield Span(name, int(start), int(start) + round(float(milliseconds) * 1e6))


def without_wrappers(profiled: list[Span], ours: list[Span]) -> list[Span]:
    """Drops the `ops.Custom` that ran each of our kernels: the last to start of those round it."""
    is_custom = [span.name.rpartition("/")[2].partition("-")[0] == "Custom" for span in profiled]
    customs = sorted((span.start, i) for i, span in enumerate(profiled) if is_custom[i])
    wrappers: set[int] = set()
    for run in ours:
        started = bisect_right(customs, (run.start, len(profiled)))
        earlier = (customs[place][1] for place in reversed(range(started)))
        unused = (i for i in earlier if i not in wrappers and profiled[i].end >= run.start)
        wrappers.add(next(unused, -1))
    return [span for i, span in enumerate(profiled) if i not in wrappers]
