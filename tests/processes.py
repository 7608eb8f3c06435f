"""Runs Python in a process of its own, for what happens once per process."""

import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PRELUDE = """
import gc
import mindspore as ms
import numpy as np
import mindspore_fused as msf
gc.freeze()  # MindSpore collects garbage whenever it compiles a Cell.
x = ms.Tensor([1.0, -1.0])
def peak_kb():  # Not getrusage(), which starts from the parent's peak.
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def run(*command, cwd=ROOT, check=True, timeout=900, **environment):
    done = subprocess.run(
        [*map(str, command)],
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def python(code, **options):
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.py")  # A file, because MindSpore compiles from source text.
        script.write_text(PRELUDE + textwrap.dedent(code))
        return run(sys.executable, script, **{"PYTHONPATH": str(ROOT), **options})
