"""Every kernel between guard pages, under the sanitizers and other compilers."""

import subprocess

import mindspore as ms
import pytest

from mindspore_fused._probes import EDGES, TOLERANCE, Probe
from mindspore_fused._runtime import cpu
from tests.backends import ASCEND
from tests.builds import built
from tests.native.driver import Driver

pytestmark = pytest.mark.slow

CPUS = cpu.instruction_sets()
BUILDS = [
    *[(library, "asan") for library in (*CPUS, "cuda_emulated", "ascend_emulated")],
    (CPUS[0], "tsan"),
    ("cuda_emulated", "tsan"),
    *[(library, "clang") for library in CPUS],
    ("baseline", "aarch64"),
]


def is_promised(library, dtype, op, *args):
    if (library, op) != ("ascend_emulated", "attention"):
        return True
    head_size, _, bias, *_ = args
    return ASCEND.has_attention(getattr(ms, dtype), head_size, bias is not None)


@pytest.mark.parametrize(("library", "variant"), BUILDS)
def test_edges(library, variant):
    threads = ["3"] * (library in CPUS)
    qemu = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"] * (variant == "aarch64")
    command = [*qemu, built("driver", variant), built(f"msf_{library}", variant), *threads]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        for dtype in TOLERANCE:
            for op, *args in EDGES:
                if is_promised(library, dtype, op, *args):
                    getattr(Probe(Driver(process), dtype), op)(*args)
    assert process.returncode == 0
