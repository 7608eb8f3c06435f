import mindspore as ms
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindspore_fused.ops._copy import copy_into
from tests.numeric import exact, floats, generators, normal, parameter, tensor
from tests.ops.test_ema import sizes


@given(st.lists(st.tuples(sizes, floats, floats), min_size=1, max_size=5), generators)
def test_floats_are_rounded_once(backend, specs, rng):
    targets = [parameter(np.full(shape, np.nan), dtype) for shape, dtype, _ in specs]
    sources = [normal(rng, shape, dtype) for shape, _, dtype in specs]
    want = [tensor(values, t.dtype) for values, t in zip(exact(sources), targets)]
    with backend.running("Copy"):
        copy_into(targets, sources)
        assert all(map(np.array_equal, exact(targets), exact(want)))


@pytest.mark.parametrize("condition", [0, 1])
def test_condition_on_the_device(binding, compiled, condition):
    weight, count = parameter([1, 2]), parameter([0], ms.int64)

    def copy(x, n, condition):
        copy_into((weight, count), (x, n), condition)
        return x

    with binding.running("Copy"):
        compiled(copy)(tensor([3, 4]), tensor([2**62 + 1], ms.int64), tensor(condition)).asnumpy()
        assert exact(weight).tolist() == [[1, 2], [3, 4]][condition]
        assert count.asnumpy().tolist() == [(2**62 + 1) * condition]
