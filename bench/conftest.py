import pytest

from mindspore_fused._runtime import machine
from mindspore_fused.benchmark import workloads
from mindspore_fused.benchmark.torch_side import TorchSide


def pytest_addoption(parser):
    parser.addoption("--rounds", type=int, default=7, help="timings of each side")
    parser.addoption("--quick", action="store_true", help="one small workload for each op")


def pytest_generate_tests(metafunc):
    chosen = workloads.QUICK if metafunc.config.getoption("--quick") else workloads.STANDARD
    metafunc.parametrize("contest", chosen, indirect=True, ids=lambda w: w.name, scope="module")


@pytest.fixture(scope="session")
def torch_side():
    with TorchSide(int(machine.describe()["threads"])) as side:
        yield side
