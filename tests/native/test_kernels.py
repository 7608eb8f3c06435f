"""Every kernel between guard pages, under the sanitizers and other compilers."""

import ctypes
import subprocess

import pytest

from mindspore_fused._catalog import SAMPLES
from mindspore_fused._catalog._sample import FLOATS
from mindspore_fused._probes import is_accepted, probe
from mindspore_fused._runtime import cpu
from tests.backends import ASCEND, BEST_CPU, CUDA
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


# The driver's library is in another process, so one of the same sources says what it takes.
TWINS = {"cuda_emulated": CUDA, "ascend_emulated": ASCEND}
CASES = [sample for op in SAMPLES.values() for sample in (*op.variants, *op.edges)]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("library", "variant"), BUILDS)
def test_edges(library, variant, dtype):
    threads = ["3"] * (library in CPUS)
    qemu = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"] * (variant == "aarch64")
    command = [*qemu, built("driver", variant), built(f"msf_{library}", variant), *threads]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        for sample in CASES:
            if is_accepted(TWINS.get(library, BEST_CPU).backend.entry_points, sample, dtype):
                probe(Driver(process), sample, dtype)
    assert process.returncode == 0


@pytest.mark.parametrize("dtype", FLOATS)
def test_products_in_pairs_of_bfloat16(dtype):
    """Few processors have AVX512-BF16, and qemu does not."""
    library = built("msf_avx512_bf16_emulated")
    assert ctypes.CDLL(library).HasBFloat16Products()
    command = [built("driver"), library, "3"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        for op in (SAMPLES["dense"], SAMPLES["attention"]):
            for sample in (*op.variants, *op.edges):
                probe(Driver(process), sample, dtype)
    assert process.returncode == 0
