"""`use_backend`, `explain` and the environment variables."""

import os
import threading
from unittest import mock

import mindspore as ms
import numpy as np
import pytest

import mindspore_fused as msf
from mindspore_fused._runtime import cpu, devices
from tests.backends import BEST_CPU
from tests.numeric import assert_close, exact, parameter, tensor
from tests.processes import python

X = tensor([1, -1])
GELU_OF_X = [0.8413447, -0.1586553]


def kernel_runs(call):
    before = BEST_CPU.backend.launches("Gelu")
    assert_close(call(), GELU_OF_X)
    return BEST_CPU.backend.launches("Gelu") > before


def test_blocks_nest_and_survive_an_exception():
    assert kernel_runs(lambda: msf.ops.gelu(X))
    with msf.use_backend("fallback"):
        with pytest.raises(ZeroDivisionError), msf.use_backend("native"):
            _ = kernel_runs(lambda: msf.ops.gelu(X)) / 0
        assert not kernel_runs(lambda: msf.ops.gelu(X))
    assert kernel_runs(lambda: msf.ops.gelu(X))


def test_blocks_of_two_threads_may_overlap():
    entered, may_leave = threading.Event(), threading.Event()

    def other():
        with msf.use_backend("native"):
            entered.set()
            may_leave.wait()

    thread = threading.Thread(target=other)
    thread.start()
    entered.wait()
    with msf.use_backend("fallback"):
        may_leave.set()
        thread.join()
        assert not kernel_runs(lambda: msf.ops.gelu(X))


def test_compiled_code_keeps_its_choice():
    @ms.jit
    def compiled(x):
        return msf.ops.gelu(x)

    with msf.use_backend("fallback"):
        assert not kernel_runs(lambda: compiled(X))
    assert not kernel_runs(lambda: compiled(X))


def test_unknown_backend():
    with pytest.raises(ValueError, match="auto, native, fallback"), msf.use_backend("cuda"):
        pass


def test_native_raises_rather_than_falls_back():
    with msf.use_backend("native"), pytest.raises(RuntimeError, match="float64"):
        msf.ops.gelu(tensor([1], ms.float64))


def test_explain():
    assert msf.explain(msf.ops.gelu, X, approximate="tanh").backend == BEST_CPU.backend.name
    assert "float64" in str(msf.explain(msf.ops.gelu, tensor([1], ms.float64)))
    with msf.use_backend("fallback"):
        assert msf.explain(msf.ops.gelu, X).backend == "fallback"
    with pytest.raises(ValueError, match="bias"):
        msf.explain(msf.ops.bias_gelu, X, tensor([1]))
    with pytest.raises(TypeError, match="op must be"):
        msf.explain(ms.ops.gelu, X)


def test_explain_runs_nothing():
    shadow = parameter([0, 0])
    assert msf.explain(msf.ops.ema_update, [shadow], [X], 0.5).backend == BEST_CPU.backend.name
    assert not exact(shadow).any()


@pytest.mark.parametrize("variable", ["BACKEND", "ISA", "THREADS"])
def test_unknown_value_of_a_variable(variable, monkeypatch):
    monkeypatch.setenv(f"MINDSPORE_FUSED_{variable}", "many")
    with (
        mock.patch.dict(devices.loaded, clear=True),
        pytest.raises(ValueError, match=f"MINDSPORE_FUSED_{variable} must be .* not 'many'"),
    ):
        msf.ops.gelu(X)


def test_variables_choose(monkeypatch):
    monkeypatch.setenv("MINDSPORE_FUSED_ISA", "baseline")
    monkeypatch.setenv("MINDSPORE_FUSED_THREADS", "3")
    backend = cpu.load()
    assert (backend.name, backend.library.ThreadCount()) == ("cpu-baseline", 3)
    monkeypatch.delenv("MINDSPORE_FUSED_THREADS")
    assert cpu.load().library.ThreadCount() == len(os.sched_getaffinity(0))
    monkeypatch.setenv("MINDSPORE_FUSED_BACKEND", "fallback")
    assert not kernel_runs(lambda: msf.ops.gelu(X))


def test_attention_memory_is_linear():
    """The scores of 1x4x8192x64 alone would take 1,074 MB."""
    done = python("""
        def step(length):
            q, k, v = (ms.Tensor(np.ones((1, 4, length, 64), np.float32)) for _ in range(3))
            with msf.use_backend("native"):
                grads = ms.grad(lambda *qkv: msf.ops.attention(*qkv), (0, 1, 2))(q, k, v)
                assert np.allclose(grads[2].asnumpy(), 1, atol=1e-4)
            return peak_kb() / 1024
        small = step(8)
        print(step(8192) - small)
    """)
    assert 20 < np.float64(done.stdout.split()[-1]) < 200  # The inputs alone take 25.
