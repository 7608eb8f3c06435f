"""Each backend's multi-tensor harness takes a rule that it has never seen, on five lists."""

import ctypes

import numpy as np
import pytest

import mindspore_fused as msf
from mindspore_fused._catalog._sample import Sample
from mindspore_fused._catalog._signature import (
    Each,
    Float,
    PerTensor,
    Signature,
    Updated,
    Workspace,
)
from mindspore_fused._entry_points import EntryPoints
from mindspore_fused._probes import probe
from mindspore_fused._runtime import cuda
from tests.backends import ASCEND, Target
from tests.builds import built
from tests.numeric import assert_close, tensor
from tests.raw import InProcess


def five(weights, grads, sums, products, copies, rate):
    sums = [s + g * r for s, g, r in zip(sums, grads, rate)]
    weights = [w - s * r for w, s, r in zip(weights, sums, rate)]
    products = list(map(np.multiply, products, grads))
    return {"weights": weights, "sums": sums, "products": products, "copies": weights}


READ, WRITTEN = Each(Float()), Updated(Each(Float()))
LISTS = {"weights": WRITTEN, "grads": READ, "sums": WRITTEN, "products": WRITTEN, "copies": WRITTEN}
FIVE = Signature("Five", {**LISTS, "rate": PerTensor}, {"workspace": Workspace}, five)
# More entries than one launch of either accelerator holds.
SHAPES = [(70001,), (0,), (8195,), *[(size,) for size in range(100)]]
SAMPLE = Sample(FIVE, shapes=SHAPES, rate=(0.5, 0.25, 1.0), dtypes={"weights": "float32"})


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("backend", ["cpu", "cuda", "ascend"])
def test_five_lists(backend, dtype):
    entry_points = EntryPoints(ctypes.CDLL(built(f"msf_five_{backend}")))
    probe(InProcess(entry_points), SAMPLE, dtype)
    assert entry_points.launches("Five") > 0


def test_ascend_glue_takes_any_signature(tmp_path):
    glue = ASCEND.backend._glue
    try:
        backend = type(ASCEND.backend)("five", built("msf_five_ascend"), glue, tmp_path / "stamp")
        before = backend.entry_points.launches("Five")
        assert backend.probe_device.fault(SAMPLE, "float16") is None
        assert backend.entry_points.launches("Five") - before == 1
    finally:
        glue.open_library(str(ASCEND.backend.path))


def test_op_without_a_kernel_on_this_backend_falls_back():
    lacking = Target("cuda", lambda: cuda.CudaBackend("cuda", built("msf_five_cuda")))
    x = tensor([20])
    with lacking.selected():
        with pytest.raises(RuntimeError, match="cuda has no Gelu kernel"):
            msf.ops.gelu(x)
        with msf.use_backend("auto"):
            assert str(msf.explain(msf.ops.gelu, x)) == "fallback: cuda has no Gelu kernel"
            assert_close(msf.ops.gelu(x), [20])
