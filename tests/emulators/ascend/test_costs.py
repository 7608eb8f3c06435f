"""The model counts as the manual's tables say, and the kernels keep their ceilings on it."""

import pytest

from bench.ascend_model import Case, estimates
from tests.builds import built
from tests.processes import run

COUNTS = {
    "partial_repeat": "V=11 least=11",
    "exponential": "V=20 least=20",
    "widening": "V=10 least=10",
    "whole_reduce": "V=70 least=70",
    "block_reduce": "V=10 least=10",
    "three_operands": "V=20 least=20",
    "two_operands": "V=10 least=10",
    "one_bank_group": "V=80 least=80",
    "round_trip": "MTE2=32 MTE3=16 stalls=1 bytes=6144 least=32",
    "mixed_product": "M=24 MTE1=64 FIX=48 bytes=6144 least=64",
}


@pytest.mark.parametrize("kernel", COUNTS)
def test_counts(kernel):
    assert run(built("counted_ascend"), kernel).stdout.strip() == COUNTS[kernel]


@pytest.mark.parametrize(
    ("case", "forward", "backward"),
    [
        (Case("layer_norm", (256, 768), cube_cores=1), 0.85, 0.65),
        (Case("gelu", (16, 4096), cube_cores=1), 0.65, 0.45),
        (Case("gelu", (16, 4096), {"approximate": "tanh"}, cube_cores=1), 0.7, 0.6),
    ],
    ids=["layer_norm", "erf", "tanh"],
)
def test_ceilings(case, forward, backward):
    for found, least in zip(estimates(case), (forward, backward)):
        assert least <= found.ceiling < 1
        assert found.scalar_stalls == 0
