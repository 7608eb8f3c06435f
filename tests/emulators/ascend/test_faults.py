"""Each of the emulator's rules fires, and the same kernel passes without its fault."""

from pathlib import Path

import pytest

from tests.builds import built
from tests.processes import ROOT, run

HERE = Path(__file__).parent
INCLUDES = ["-std=c++17", "-DASCENDC_CPU_DEBUG", f"-I{ROOT}", f"-I{ROOT}/csrc", f"-I{HERE}/include"]
REPORTS = {
    "capacity": "exceed their memory",
    "bounds": "leaves its buffer",
    "alignment": "misaligned",
    "partial_copy": "partial block",
    "field_range": "out of range",
    "cube_field_range": "16-bit field",
    "partial_comparison": "partial repeat",
    "overlap": "overlap partly",
    "mask_range": "mask is out of range",
    "overlap_in_a_repeat": "overlap partly",
    "overlap_across_repeats": "V then V",
    "block_sums_alignment": "misaligned",
    "masked_block": "wrong values",
    "rounding": "rounding mode",
    "padding": "wrong values",
    "vector_after_vector": "V then V",
    "vector_after_load": "MTE2 then V",
    "load_after_vector": "V then MTE2",
    "scalar_after_vector": "V then S",
    "vector_after_scalar": "S then V",
    "load_after_store": "MTE3 then MTE2",
    "double_set": "set twice",
    "missing_set": "not set",
    "leftover_set": "never awaited",
    "exhausted_queue": "no free buffer",
    "leaked_buffer": "never freed",
    "overlapping_blocks": "race between cores",
    "shared_cache_line": "race between cores",
    "stale_scalar": "stale",
    "mixed_unordered": "race between cores",
    "mixed_deadlock": "wait for each other",
    "mixed_double_set": "set twice",
    "mixed_small_products": "M then M",
    "mixed_event_ids": "no event id is left",
    "mixed_wrong_core": "no such memory",
}


@pytest.mark.parametrize("kernel", REPORTS)
def test_fault_is_caught(kernel):
    program = built("faulty_ascend")
    run(program, kernel, 0)
    faulty = run(program, kernel, 1, check=False)
    assert faulty.returncode == 1
    assert REPORTS[kernel] in faulty.stderr


def test_bfloat16_arithmetic_does_not_compile():
    options = ["-fsyntax-only", "-DBFLOAT16_ARITHMETIC", *INCLUDES]
    assert "no arithmetic on" in run("c++", *options, HERE / "faulty.cpp", check=False).stderr
