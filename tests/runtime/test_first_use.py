"""An accelerator's kernels are compared with NumPy before they get a user's data."""

import mindspore as ms
import numpy as np
import pytest

import mindspore_fused as msf
from mindspore_fused._runtime import ascend, cuda, devices, machine
from tests import reference
from tests.backends import EmulatedAscend, EmulatedCuda
from tests.numeric import assert_close, exact, normal, parameter, tensor


@pytest.fixture(params=[(EmulatedCuda, 80), (EmulatedAscend, 20)], ids=["cuda", "ascend"])
def sound(request):
    """A backend that has checked nothing yet."""
    kind, chip = request.param
    return kind("emulator", chip)


@pytest.fixture
def broken(sound):
    """Its kernels are wrong: they run only their last block."""
    with sound.selected(), sound.ends_only(), msf.use_backend("auto"):
        yield sound.backend


def test_wrong_kernel_warns_once_and_falls_back(broken, compiled):
    def normalize(x):
        return msf.ops.layer_norm(x, 8)

    x = normal(np.random.default_rng(0), (3, 8))
    with pytest.warns(RuntimeWarning, match="failed its check on first use: LayerNorm") as caught:
        results = [compiled(normalize)(x), normalize(x)]
    assert sum(warning.category is RuntimeWarning for warning in caught) == 1
    for y in results:
        assert_close(y, reference.layer_norm(exact(x))[0])
    assert "first use" in msf.explain(msf.ops.layer_norm, x, 8).reason
    assert len(machine.first_use_faults()) == 1


def test_wrong_kernel_never_touches_a_weight(broken):
    shadows, params = [parameter([0]), parameter([0])], [tensor([2]), tensor([4])]
    with (
        pytest.warns(RuntimeWarning),
        pytest.raises(RuntimeError, match="first use"),
        msf.use_backend("native"),
    ):
        msf.ops.ema_update(shadows, params, 0.5)
    msf.ops.ema_update(shadows, params, 0.5)
    assert exact(shadows) == [1, 2]


def test_first_use_under_autograd_and_amp(sound, mode):
    class Activation(ms.nn.Cell):
        def construct(self, x):
            return msf.ops.gelu(x)

    x = tensor([1, -1])
    with sound.running("Gelu", "GeluGrad"):
        value, slope = ms.value_and_grad(Activation().to_float(ms.float16))(x)
        want, backward = reference.gelu(exact(x))
        np.testing.assert_allclose(exact([value, slope]), [want, backward(1)[0]], atol=1e-3)


@pytest.mark.parametrize(("device", "module"), [("GPU", cuda), ("Ascend", ascend)])
def test_unbuilt_kernels_name_the_cure(monkeypatch, tmp_path, device, module):
    monkeypatch.setattr(module, "PACKAGE", tmp_path)
    monkeypatch.setattr(devices, "current_device", lambda: device)
    monkeypatch.setattr(devices, "loaded", {})
    cure = f"MINDSPORE_FUSED_{module.__name__.rpartition('.')[2].upper()}=1"
    with pytest.warns(RuntimeWarning, match=cure):
        assert_close(msf.ops.global_norm([tensor([3, 4])]), 5)
    assert cure in msf.explain(msf.ops.global_norm, [tensor([3, 4])]).reason
