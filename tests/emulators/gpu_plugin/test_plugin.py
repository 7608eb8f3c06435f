"""The package under MindSpore's GPU plugin. A process has one device, so pytest runs again."""

import sys
from pathlib import Path

import pytest

from tests.emulators.gpu_plugin import process
from tests.processes import run

pytestmark = process.needs_plugin


def test_inside():
    files = sorted(Path(__file__).with_name("inside").glob("[!_]*.py"))
    command = sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *files
    run(*command, **process.environment(), MINDSPORE_FUSED_BACKEND="native")


def test_check():
    """It runs every op of the catalog against float64, in each dtype, eager and compiled."""
    code = """
        from mindspore_fused import cli
        from mindspore_fused.benchmark.workloads import CHECKS

        # Their product, or their rounding, is in stock kernels, which do nothing here.
        products = ("dense", "linear_cross_entropy")
        CHECKS[:] = [w for w in CHECKS if w.op not in products and "compute_dtype" not in w.options]
        raise SystemExit(cli.main(["check"]))
    """
    *lines, summary = process.python(code).stdout.splitlines()
    skipped = [line for line in lines if "skipped" in line]
    count = len(lines) - len(skipped)
    assert summary == f"{count} of {count} match float64. {count} ran on kernels. Backend: cuda"
    assert skipped
    for line in skipped:
        assert line.startswith(("residual_layer_norm", "residual_rms_norm"))
        assert "bfloat16 +backward, eager: skipped. On a GPU MindSpore cannot" in line


@pytest.mark.parametrize(("capability", "at_64"), [(80, "cuda"), (70, "vendor")])
def test_auto_keeps_float16_attention_on_tensor_cores(capability, at_64):
    code = """
        halves = [(ms.float16, size) for size in (64, 12, 256)]
        for dtype, size in [*halves, (ms.float32, 64), (ms.bfloat16, 64)]:
            q = ms.Tensor(np.ones((1, 2, 3, size)), dtype)
            print(msf.explain(msf.ops.attention, q, q, q).backend)

        def attend(q, mask, bias):
            return msf.ops.attention(q, q, q, mask, bias, causal=True)

        q, mask = ms.Tensor(np.ones((1, 2, 3, 12)), ms.float16), ms.Tensor([False, False, True])
        for gradient in (ms.grad(attend, (0, 2)), ms.jit(ms.grad(attend, (0, 2)))):
            dq, dbias = gradient(q, mask, ms.Tensor([0.0, 1.0, 2.0]))
            assert (dq.asnumpy().shape, dbias.asnumpy().shape) == (q.shape, (3,))
    """
    done = process.python(code, capability)
    assert done.stdout.split() == [at_64, "vendor", "vendor", "cuda", "cuda"]
    assert "deprecated" not in done.stderr
