"""Runs a worker under each of compute-sanitizer's tools, side by side and for a limited time."""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from supervisor import Outcome, Skipped, supervise

PROGRAM = "compute-sanitizer"
TOOLS = ("memcheck", "racecheck", "synccheck")

_OUR_KERNELS = "kns=3msf4cuda"  # A part of the mangled name of all that is in msf::cuda.
_PREFIX = "========= "
_REFUSALS = ("Device not supported", "Detected an unsupported driver version")


def _on_line(outcome: Outcome, case: str, line: str) -> None:
    message = line.removeprefix(_PREFIX)
    if any(refusal in message for refusal in _REFUSALS):
        raise Skipped(f"{PROGRAM} says: {message}")
    if line.strip("= ") in ("", "COMPUTE-SANITIZER"):
        return
    # The details of a report are indented. The exit status tells whether it was an error.
    is_heading = line.startswith(_PREFIX) and message[0] != " " and "SUMMARY" not in message
    outcome.say(f"in {case}: {message}" if is_heading else message)


def run(worker: Sequence[str], tools: Sequence[str], seconds: float) -> list[Outcome]:
    if not shutil.which(PROGRAM):
        return [Outcome("sanitize", skipped_because=f"{PROGRAM} is not on PATH")]
    usage = subprocess.run([PROGRAM, "--help"], capture_output=True, text=True, timeout=60).stdout
    only = "--kernel-name" if "--kernel-name" in usage else "--kernel-regex"  # CUDA 11's name.

    def under(tool: str) -> Outcome:
        options = ["--tool", tool, only, _OUR_KERNELS, "--error-exitcode", "1"]
        options += ["--print-limit", "10", "--show-backtrace", "device"]
        if tool == "memcheck":  # PyTorch makes calls that may fail. Ours check their status.
            options += ["--report-api-errors", "no"]
        return supervise(
            tool,
            [PROGRAM, *options, *worker],
            step_seconds=seconds,
            # Without its cache PyTorch gives each tensor an allocation, whose ends the tool sees.
            environment={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
            on_line=_on_line,
        )

    with ThreadPoolExecutor(len(tools)) as pool:
        return list(pool.map(under, tools))
