"""An op can name a vendor's fused op as what "auto" takes on a device."""

from dataclasses import replace

import mindspore as ms
import pytest

import mindspore_fused as msf
from mindspore_fused._runtime import Vendor, devices
from mindspore_fused._runtime.libraries import Unavailable
from mindspore_fused.ops import _gelu
from tests.backends import BEST_CPU
from tests.numeric import assert_close, tensor
from tests.ops.test_modes import fresh

X, OURS, THEIRS = tensor([1, -1]), [0.8413447, -0.1586553], [1, 0]


def relu(x, bias, use_tanh):
    """Its values tell it from our kernel and our fallback."""
    return ms.ops.relu(x)


def gelu(x):
    return msf.ops.gelu(x)


def name_a_vendor(monkeypatch, device):
    vendor = Vendor("ReLU", relu, lambda x, bias: bias is None)
    monkeypatch.setattr(_gelu, "_GELU", replace(_gelu._GELU, vendors={device: [vendor]}))


def test_auto_takes_it_with_its_gradient(monkeypatch, compiled):
    name_a_vendor(monkeypatch, "CPU")
    before = BEST_CPU.backend.launches("Gelu")
    with msf.use_backend("auto"):
        assert_close(compiled(fresh(gelu))(X), THEIRS)
        assert_close(ms.grad(compiled(fresh(gelu)))(X), THEIRS)
        explanation = msf.explain(msf.ops.gelu, X)
    assert BEST_CPU.backend.launches("Gelu") == before
    assert explanation.backend == "vendor"
    assert "ReLU" in explanation.reason


def test_native_and_fallback_do_not(monkeypatch, route):
    name_a_vendor(monkeypatch, "CPU")
    with route.running("Gelu"):
        assert_close(gelu(X), OURS)


@pytest.mark.parametrize(("device", "bias"), [("CPU", tensor([0, 0])), ("Ascend", None)])
def test_only_where_it_fits(monkeypatch, device, bias):
    name_a_vendor(monkeypatch, device)
    with BEST_CPU.running("Gelu"), msf.use_backend("auto"):
        assert_close(gelu(X) if bias is None else msf.ops.bias_gelu(X, bias), OURS)


@pytest.mark.filterwarnings("error:mindspore_fused runs on")
def test_it_needs_none_of_our_kernels(monkeypatch):
    name_a_vendor(monkeypatch, "CPU")
    monkeypatch.setattr(devices, "loaded", {"CPU": Unavailable("nothing was built for this test")})
    with msf.use_backend("auto"):
        assert_close(gelu(X), THEIRS)
