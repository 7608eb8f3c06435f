"""The workloads of `mindspore-fused bench` under pytest-benchmark. A round is four calls."""

import pytest

from mindspore_fused.benchmark.contest import Contest

SIDES = ["fused compiled", "fused eager", "stock compiled", "stock eager", "pytorch"]


@pytest.fixture(scope="module")
def contest(request):
    return Contest(request.param)


@pytest.mark.parametrize("name", SIDES)
def test_op(benchmark, contest, name, torch_side, pytestconfig):
    if not contest.has(name):
        pytest.skip("the op names no such rival")
    side = contest.checked_side(name, torch_side)
    assert not isinstance(side, str), side
    benchmark.group = contest.workload.name
    rounds = pytestconfig.getoption("--rounds")
    benchmark.pedantic(side.seconds_per_call, (1,), rounds=rounds, warmup_rounds=int(rounds > 1))
