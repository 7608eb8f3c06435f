import pytest

from mindspore_fused._runtime import machine
from mindspore_fused.benchmark.torch_side import TorchSide


@pytest.fixture(scope="session")
def torch_side():
    with TorchSide(int(machine.describe()["threads"])) as side:
        yield side
