"""A short, seeded run of fuzz.cpp. docs/contributing.md has the command for a long one."""

import itertools
import re

import numpy as np
import pytest

from mindspore_fused._catalog import SIGNATURES
from tests.builds import built
from tests.processes import run
from tests.raw import as_array, recorded_calls


def seed(sample, kernel, args):
    """A line of calls.txt, as fuzz.cpp describes it."""
    words = [kernel.name]
    for slot, arg in zip(
        kernel.flat_inputs(sample.length) + kernel.flat_outputs(sample.length), args
    ):
        array = as_array(arg)
        dtype = "none" if array is None else array.dtype.name
        dims = np.shape(array)
        if slot.argument.role == "workspace":
            dims = ["=20000"]
        elif slot.argument.dims in ("tensors", "layout_number"):
            dims = [f"={size}" for size in dims]
        elif dims and slot.argument.dims.rpartition(" ")[2].isdigit():
            dims = [*dims[:-1], f"={dims[-1]}"]
        words.append(",".join([dtype.replace("float16", "own"), *map(str, dims)]))
    return " ".join(words)


def write_corpus(folder, calls):
    """Undamaged inputs for each call, so that no kernel is reached only by luck.

    fuzz.cpp reads an input from its end: the call, whether integers are 1, and then the sizes and
    the count of damages, modulo 5.
    """
    width = ((calls - 1).bit_length() + 7) // 8
    for call, size in itertools.product(range(calls), (5, 10)):
        tail = b"\1" + call.to_bytes(width, "little")
        (folder / f"{call}-{size}").write_bytes(bytes([size] * 64) + tail)


@pytest.mark.slow
def test_entry_points_compute_or_refuse(tmp_path):
    options = [
        "-seed=1",
        "-runs=20000",
        "-len_control=0",
        "-max_len=96",
        "-timeout=20",
        "-close_fd_mask=2",
    ]
    # The peak that libFuzzer watches is inherited from this process.
    options += ["-rss_limit_mb=0", "-malloc_limit_mb=2048"]
    program = built("fuzz", "fuzz")
    seeds = sorted({seed(*call) for call in recorded_calls("float16")})
    program.with_name("calls.txt").write_text("\n".join(seeds) + "\n")
    write_corpus(tmp_path, len(seeds))
    done = run(program, *options, tmp_path, cwd=tmp_path)
    assert sorted(re.findall(r"^Computed (\w+)$", done.stdout, re.MULTILINE)) == sorted(SIGNATURES)
