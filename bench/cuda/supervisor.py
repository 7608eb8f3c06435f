"""Runs a worker's cases to the end. A CUDA fault spoils its process, so a fresh one takes over."""

from __future__ import annotations

import math
import os
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Callable

# A worker's lines that are meant for the supervisor begin with these.
TOTAL, BEGUN, PASSED, FAILED = "@total ", "@begun ", "@passed", "@failed "


class Skipped(Exception):
    """The step cannot run on this machine."""


@dataclass
class Outcome:
    step: str
    total: int | None = None
    begun: int = 0
    passed: int = 0
    failures: list[str] = field(default_factory=list)
    skipped_because: str = ""

    def say(self, text: str) -> None:
        print(f"{self.step}: {text}\n", end="", flush=True)  # One write, as threads share stdout.

    def fail(self, case: str, reason: str) -> None:
        self.failures.append(f"{case}: {reason}")
        self.say(f"FAILED {self.failures[-1]}")

    def __str__(self) -> str:
        if self.skipped_because:
            return f"{self.step}: SKIPPED, because {self.skipped_because}"
        counts = f"{self.step}: {self.passed} of {self.total or 0} cases passed"
        return "\n  FAILED ".join([counts, *self.failures])


def _lines(
    command: Sequence[str], environment: Mapping[str, str], deadline: Callable[[], float]
) -> Iterator[str]:
    """What a command prints. Raises if it fails, or is silent until the deadline."""
    process = subprocess.Popen(
        command,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,  # So that a sanitizer's child can be ended with it.
    )
    lines: queue.Queue[str | None] = queue.Queue()

    def read() -> None:
        for line in process.stdout or ():
            lines.put(line.rstrip())
        lines.put(None)

    def seconds_left() -> float:
        return min(max(deadline() - time.monotonic(), 0), threading.TIMEOUT_MAX)

    threading.Thread(target=read, daemon=True).start()
    try:
        while (line := lines.get(timeout=seconds_left())) is not None:
            yield line
        if status := process.wait(seconds_left()):
            raise ChildProcessError(f"its process ended with status {status}")
    except (queue.Empty, subprocess.TimeoutExpired):
        raise TimeoutError("out of time") from None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _show(outcome: Outcome, case: str, line: str) -> None:
    print(line, flush=True)


def supervise(
    step: str,
    worker: Sequence[str],
    *,
    case_seconds: float = math.inf,
    step_seconds: float = math.inf,
    environment: Mapping[str, str] | None = None,
    on_line: Callable[[Outcome, str, str], None] = _show,
) -> Outcome:
    """on_line(outcome, case, line) gets what else is printed, and may raise Skipped."""
    outcome, end = Outcome(step), time.monotonic() + step_seconds

    def deadline() -> float:
        return min(end, case_start + case_seconds)

    while True:
        first, earlier_failures = outcome.begun, len(outcome.failures)
        case, is_in_case, case_start = "the start", False, time.monotonic()
        command = [*worker, "--first", str(first)]
        try:
            with closing(_lines(command, environment or {}, deadline)) as lines:
                for line in lines:
                    if line.startswith(TOTAL):
                        outcome.total = int(line.removeprefix(TOTAL))
                    elif line.startswith(BEGUN):
                        case, case_start = line.removeprefix(BEGUN), time.monotonic()
                        outcome.begun, is_in_case = outcome.begun + 1, True
                    elif line == PASSED:
                        outcome.passed, is_in_case = outcome.passed + 1, False
                    elif line.startswith(FAILED):
                        outcome.fail(case, line.removeprefix(FAILED))
                        is_in_case = False
                    else:
                        on_line(outcome, case, line)
            if is_in_case or (outcome.begun == first and first != outcome.total):
                outcome.fail(case, "its process ended early")
        except Skipped as reason:
            outcome.skipped_because = str(reason)
            return outcome
        except TimeoutError as error:
            outcome.fail(case, str(error))
        except ChildProcessError as error:
            if is_in_case or len(outcome.failures) == earlier_failures:
                outcome.fail(
                    case if is_in_case or outcome.begun == first else "the end", str(error)
                )
        if outcome.begun in (first, outcome.total) or time.monotonic() >= end:
            return outcome
