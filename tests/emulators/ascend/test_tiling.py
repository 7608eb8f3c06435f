"""How work is dealt to the cores of each chip."""

import math

import mindspore as ms
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.backends import EmulatedAscend
from tests.builds import built
from tests.ops import test_attention, test_lars, test_layer_norm
from tests.processes import run

VECTOR_CORES = {"B1 and B2": 48, "B3 and B4": 40}
numels = st.sampled_from([0, 0, 1, 4096, 4097]) | st.integers(0, 2**20) | st.integers(0, 2**40)


@pytest.mark.parametrize("cores", VECTOR_CORES.values(), ids=VECTOR_CORES)
@given(st.integers(0, 100).flatmap(lambda n: st.lists(numels, min_size=n, max_size=n)))
def test_every_tile_is_dealt_once_and_evenly(cores, sizes):
    tiles = [math.ceil(size / 4096) for size in sizes]
    next_tile = 0
    for line in run(built("ascend_tiling"), cores, *sizes).stdout.splitlines():
        first, count, first_tile, tile_count, used, each = map(int, line.split())
        assert first_tile == next_tile == sum(tiles[:first])
        assert 0 < tile_count == sum(tiles[first : first + count])
        assert used == min(cores, tile_count)
        assert used * each <= tile_count < used * (each + 1)
        next_tile += tile_count
    assert next_tile == sum(tiles)


def test_kernels_on_the_smaller_chip():
    chip, rng = EmulatedAscend("ascend-b3", 20), np.random.default_rng(0)
    test_lars.check(chip, rng, [((70001,), *[ms.float32] * 3)] * 3)
    test_layer_norm.check(chip, rng, (101, 4100), ms.float16)
    test_attention.check(chip, test_attention.Case(batch=3, key_heads=4, dtype=ms.float16))


def test_rows_further_apart_than_a_copy_can_stride():
    case = test_attention.Case(2, 3, 128, 128, 4, dtype=ms.bfloat16, layout="SBHD")
    test_attention.check(EmulatedAscend("ascend-b1", 24), case)
