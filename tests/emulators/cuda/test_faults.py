"""The emulator catches faults, and passes the same kernels without them."""

import pytest

from tests.builds import built
from tests.processes import run

sanitized = pytest.mark.slow


@pytest.mark.parametrize(
    ("kernel", "variant", "report"),
    [
        ("missing_barrier", "plain", "wrong values"),
        ("missing_wait", "plain", "wrong values"),
        ("divergent_barrier", "plain", "a warp missed a barrier"),
        ("divergent_shuffle", "plain", "wait for different things"),
        pytest.param("missing_barrier", "tsan", "data race", marks=sanitized),
        pytest.param("lucky_race", "tsan", "data race", marks=sanitized),
        pytest.param("race_in_first_block", "tsan", "data race", marks=sanitized),
        pytest.param("race_in_last_block", "tsan", "data race", marks=sanitized),
        pytest.param("overread", "asan", "heap-buffer-overflow", marks=sanitized),
        pytest.param("shared_overrun", "asan", "heap-buffer-overflow", marks=sanitized),
        pytest.param("misaligned_load", "asan", "misaligned address", marks=sanitized),
    ],
)
def test_fault_is_caught(kernel, variant, report):
    program = built("faulty_cuda", variant)
    run(program, kernel, 0)
    faulty = run(program, kernel, 1, check=False)
    assert faulty.returncode != 0
    assert report in faulty.stderr
