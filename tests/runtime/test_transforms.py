"""MindSpore's transforms: each works, or raises. None gives a wrong number."""

import sys

import mindspore as ms
import numpy as np
import pytest

import mindspore_fused as msf
from tests import reference
from tests.backends import FALLBACK
from tests.fusion.test_fuse import Model
from tests.numeric import assert_close, exact, normal, tensor
from tests.ops.test_modes import fresh
from tests.processes import python, run

X = tensor([[1, -1, 0.5], [2, 0, 0.3]])


def gelu(x):
    return msf.ops.gelu(x)


def slope(x):
    return ms.grad(gelu)(x)


def curvature(x):
    return ms.grad(slope)(x)


def test_second_derivative_needs_the_fallback():
    x = exact(X)
    with FALLBACK.selected():
        want = np.exp(-x * x / 2) / np.sqrt(2 * np.pi) * (2 - x * x)
        assert_close(curvature(X), want, arithmetic=1e-5)


@pytest.mark.parametrize("backend", ["BEST_CPU", "ASCEND"])
def test_second_derivative_through_a_kernel_raises(backend):
    # In a process of its own, because MindSpore's autograd does not recover from it.
    python(
        f"""
        import pytest
        from tests import backends
        from tests.runtime.test_transforms import curvature
        with backends.{backend}.selected(), pytest.raises(RuntimeError, match="bprop|no gradient"):
            curvature(x).asnumpy()
    """,
        timeout=600,
    )


def normalize_pair(x):
    return msf.ops.layer_norm(x, 2)


def test_vmap(route, mode):
    with route.running("LayerNorm"):
        assert_close(ms.vmap(fresh(normalize_pair), 1, 1)(X), reference.layer_norm(exact(X).T)[0].T)


@pytest.mark.parametrize("capture", ["trace", "bytecode"])
def test_update_under_another_capture_mode_raises(capture):
    python(
        f"""
        import os, pytest
        shadow = ms.Parameter(ms.ops.zeros(2), "shadow")
        @ms.jit(capture_mode="{capture}")
        def update(x):
            msf.ops.ema_update((shadow,), (x,), 0.5)
            return x
        with pytest.raises((RuntimeError, TypeError), match="in place|twice"):
            update(x)
        assert not shadow.asnumpy().any()
        os._exit(0)  # After any exception inside a trace, MindSpore crashes at exit.
    """,
        timeout=60,
    )


def test_export_under_the_fallback_loads_without_this_package(tmp_path):
    model, x = Model(), normal(np.random.default_rng(0), (5, 2, 12))
    msf.fuse(model)
    np.savez(tmp_path / "case.npz", x=x.asnumpy(), y=model(x).asnumpy())
    with msf.use_backend("fallback"):
        ms.export(model, x, file_name=str(tmp_path / "model"), file_format="MINDIR")
    assert b"libmsf" not in (tmp_path / "model.mindir").read_bytes()
    (tmp_path / "mindspore_fused.py").write_text("raise ImportError")
    (tmp_path / "load.py").write_text(
        "import mindspore as ms, numpy as np\n"
        "ms.set_context(mode=ms.GRAPH_MODE)\n"
        "case, model = np.load('case.npz'), ms.nn.GraphCell(ms.load('model.mindir'))\n"
        "np.testing.assert_allclose(model(ms.Tensor(case['x'])).asnumpy(), case['y'], atol=1e-5)"
    )
    run(sys.executable, "load.py", cwd=tmp_path)
