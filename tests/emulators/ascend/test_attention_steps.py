"""Attention over more keys than one step takes: its results, and its ceiling on the cycle model."""

import mindspore as ms
import pytest

from bench import ascend_model
from tests.backends import EmulatedAscend
from tests.ops.test_attention import Case, check

# With two cube cores, each goes from one tile of queries to another with a step under way.
TWO_CORES = EmulatedAscend("ascend-two-cores", 2)
CASES = {
    "three steps, then a short tile": Case(260, 1030, 128, dtype=ms.float16),
    "a full mask": Case(140, 700, dtype=ms.bfloat16, mask=[True, True], scale=-0.2),
    "a mask of keys": Case(9, 840, 128, group=3, dtype=ms.float16, mask=[True], layout="BSHD"),
    "a mask of queries": Case(100, 520, dtype=ms.float16, mask=[True, False]),
    "a diagonal across steps": Case(330, 760, dtype=ms.float16, causal="bottom_right"),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_many_steps(case):
    check(TWO_CORES, case)


def test_forward_ceiling_at_head_size_128():
    case = ascend_model.Case("attention", (1, 1, 1024, 128), cube_cores=1)
    assert next(ascend_model.estimates(case)).ceiling >= 0.55
