"""On Ascend a graph takes our kernels only once `check` has seen compiled calls pass."""

import mindspore as ms
import pytest

import mindspore_fused as msf
from mindspore_fused import _check, cli
from mindspore_fused._runtime import dispatch, is_eager, libraries, machine
from mindspore_fused.benchmark import workloads
from mindspore_fused.ops import _gelu
from tests.backends import ASCEND
from tests.emulators.vendor_ops import as_if_on, calls
from tests.numeric import assert_close, tensor
from tests.ops.test_modes import fresh


@pytest.fixture(autouse=True)
def untried(monkeypatch, tmp_path):
    monkeypatch.setattr(ASCEND.backend, "_graph_stamp", tmp_path / "stamp")
    monkeypatch.setattr(workloads, "CHECKS", [workloads.Workload("gelu", (3, 5), backward=True)])
    monkeypatch.setattr(_check, "SAMPLES", {})
    libraries.warn_of_fallback.cache_clear()
    with ASCEND.selected(), msf.use_backend("auto"):
        yield


def norm(x):
    return msf.ops.global_norm((x,))


def launches_of(function):
    before = ASCEND.backend.launches("GlobalNorm")
    assert_close(function(tensor([3, 4])), 5)
    return ASCEND.backend.launches("GlobalNorm") - before


def test_check_opens_them():
    assert "eager calls only" in machine.backends()["CPU kernels"]
    assert launches_of(norm) == 1
    with pytest.warns(RuntimeWarning, match="mindspore-fused check"):
        assert launches_of(ms.jit(fresh(norm))) == 0
    assert cli.main(["check"]) == 0
    assert launches_of(ms.jit(fresh(norm))) == 1
    assert "eager" not in machine.backends()["CPU kernels"]


@pytest.mark.filterwarnings("ignore:mindspore_fused runs on")
def test_a_wrong_compiled_result_closes_them(monkeypatch, capsys):
    def wrong_in_a_graph(*args):
        return dispatch(*args) if is_eager() else dispatch(*args) * 2

    ASCEND.backend.record_graphs(have_passed=True)
    monkeypatch.setattr(_gelu, "dispatch", wrong_in_a_graph)
    assert cli.main(["check"]) == 1
    assert "Compiled code will not take" in capsys.readouterr().out
    assert launches_of(ms.jit(fresh(norm))) == 0


def test_check_and_bench_run_ours_beside_the_vendors(capsys):
    with as_if_on("Ascend", ASCEND):
        assert cli.main(["check"]) == 0
        routes = [line.split()[-2] for line in capsys.readouterr().out.splitlines()[:-1]]
        assert routes == ["kernel", "kernel", "vendor", "vendor"]

        before = ASCEND.backend.launches("Gelu")
        options = ["--ops", "gelu", "--shapes", "8", "--against", "vendor", "--rounds", "1"]
        assert cli.main(["bench", *options, "--modes", "compiled"]) == 0
    assert ASCEND.backend.launches("Gelu") > before
    assert "over vendor" in capsys.readouterr().out


def test_a_graph_for_ge_gets_neither_ours_nor_the_vendors(monkeypatch):
    def gelu(x):
        return msf.ops.gelu(x)

    ASCEND.backend.record_graphs(have_passed=True)
    monkeypatch.setattr(ms.context, "get_jit_config", lambda: {"jit_level": "O2"})
    before = ASCEND.backend.launches("Gelu")
    with as_if_on("Ascend", ASCEND), pytest.warns(RuntimeWarning, match="GE"):
        assert_close(ms.jit(gelu)(tensor([20])), [20])
    assert (calls, ASCEND.backend.launches("Gelu")) == ([], before)
