"""The workloads of `mindspore-fused bench` under pytest-benchmark. A round is four calls."""

import pytest

from mindspore_fused.benchmark import timing, workloads


@pytest.fixture(scope="module", params=workloads.STANDARD, ids=lambda workload: workload.name)
def contest(request):
    return timing.Contest(request.param)


@pytest.mark.parametrize("name", ["fused compiled", "stock compiled", "stock eager", "pytorch"])
def test_op(benchmark, contest, name, torch_side):
    if not contest.has(name):
        pytest.skip("the op names no such rival")
    side = contest.checked_side(name, torch_side)
    assert not isinstance(side, str), side
    benchmark.group = contest.workload.name
    benchmark.pedantic(side.seconds_per_call, rounds=7, warmup_rounds=1)
