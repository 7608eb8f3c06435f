"""A MindIR file follows the backend that is in force when it is exported."""

import pickle

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import mindspore_fused as msf
from tests import reference
from tests.backends import BEST_CPU, FALLBACK
from tests.numeric import assert_close, exact, normal
from tests.processes import python

X = normal(np.random.default_rng(0), (3, 8))
WANT = reference.gelu(exact(X))[0]


def gelu(x):
    return msf.ops.gelu(x)


class Direct(nn.Cell):
    def construct(self, x):
        return msf.ops.gelu(x)


class InBranch(nn.Cell):
    def construct(self, x):
        if x.sum() > 0:
            return x + 1
        return msf.ops.gelu(x)


def fused():
    model = nn.SequentialCell(nn.Dense(8, 8), nn.LayerNorm((8,)))
    msf.fuse(model)
    return model


@pytest.fixture
def export(tmp_path):
    def to_file(model):
        ms.export(model, X, file_name=str(tmp_path / "model"), file_format="MINDIR")
        return tmp_path / "model.mindir"

    return to_file


def names_a_kernel(path):
    return b"libmsf" in path.read_bytes()


@pytest.mark.parametrize("first", [0, 1], ids=["native first", "fallback first"])
@pytest.mark.parametrize(
    "make", [fused, Direct, InBranch, lambda: gelu], ids=["fused", "direct", "branch", "function"]
)
def test_each_export_follows_use_backend(export, make, first):
    model = make()
    for name in ["native", "fallback", "native", "fallback"][first : first + 3]:
        with msf.use_backend(name):
            assert names_a_kernel(export(model)) == (name == "native")


def test_each_export_follows_the_variable(export, mode, monkeypatch):
    model = Direct()
    for name in ["auto", "fallback", "auto"]:
        monkeypatch.setenv("MINDSPORE_FUSED_BACKEND", name)
        assert names_a_kernel(export(model)) == (name == "auto")


@pytest.mark.parametrize("mode", [ms.GRAPH_MODE], indirect=True)
def test_export_leaves_the_choice_of_compiled_code(export, mode):
    model = Direct()
    with BEST_CPU.running("Gelu"):
        assert_close(model(X), WANT)
    with BEST_CPU.running("Gelu"), FALLBACK.selected():
        assert not names_a_kernel(export(model))
        assert_close(model(X), WANT)


def test_exported_cell_pickles_without_this_package(export):
    model = Direct()
    export(model)
    assert b"mindspore_fused" not in pickle.dumps(model)


def test_file_with_kernels_runs_in_another_process_on_its_own_shapes(export, tmp_path):
    with BEST_CPU.selected():
        path = export(Direct())
    np.savez(tmp_path / "case.npz", x=X.asnumpy(), y=WANT)
    python(
        f"""
        import pytest
        from tests.backends import BEST_CPU
        from tests.numeric import assert_close
        ms.set_context(mode=ms.GRAPH_MODE)
        case, model = np.load("{tmp_path}/case.npz"), ms.nn.GraphCell(ms.load("{path}"))
        with BEST_CPU.running("Gelu"):
            assert_close(model(ms.Tensor(case["x"])), case["y"])
        with pytest.raises(RuntimeError, match="only on the shapes.*fallback"):
            ms.nn.GraphCell(ms.load("{path}"))(ms.Tensor(case["x"][:2]))
    """
    )
