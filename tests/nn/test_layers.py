import copy

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import mindspore_fused as msf
from mindspore_fused._catalog.rms_norm import rms_norm
from tests import reference
from tests.numeric import assert_close, exact, normal, tensor


@pytest.mark.parametrize(("norm_axis", "params_axis"), [(-1, -1), (1, 1), (1, 2), (2, 1), (0, -1)])
def test_layer_norm_axes(route, mode, norm_axis, params_axis):
    rng = np.random.default_rng(0)
    x = normal(rng, (2, 3, 4))
    gamma, beta = (normal(rng, x.shape[params_axis:]) for _ in range(2))
    cell = msf.nn.LayerNorm(gamma.shape, norm_axis, params_axis, gamma, beta)
    rows = exact(x).reshape(*x.shape[:norm_axis], -1)
    want = reference.layer_norm(rows, eps=1e-7)[0].reshape(x.shape) * exact(gamma) + exact(beta)
    with route.running("LayerNorm"):
        assert_close(cell(x), want)


def test_layer_norm_names_a_bad_axis():
    with pytest.raises(ValueError, match="begin_norm_axis is 2"):
        msf.nn.LayerNorm((4,), 2)(tensor(np.ones((3, 4))))
    with pytest.raises(TypeError, match="begin_norm_axis must be an int, not 1e-05"):
        msf.nn.LayerNorm((4,), 1e-5)


@pytest.mark.parametrize("shape", [4, [3, 4]], ids=str)
def test_rms_norm(route, mode, shape):
    rng, cell = np.random.default_rng(0), msf.nn.RMSNorm(shape, eps=0.5)
    assert list(cell.parameters_dict()) == ["weight"]
    assert (exact(cell.weight) == np.ones(shape)).all()
    x, weight = normal(rng, (2, 3, 4)), normal(rng, shape)
    cell.weight.set_data(weight)
    want, backward = rms_norm(exact(x).reshape(-1, weight.size), exact(weight).ravel(), 0.5)
    with route.running("RmsNorm", "RmsNormGrad"):
        y, dweight = ms.value_and_grad(cell, None, cell.weight)(x)
        assert_close(y, want.reshape(x.shape))
        assert_close(dweight, backward(np.ones_like(want))[1].reshape(weight.shape))


def test_rms_norm_under_to_float(route, mode):
    with route.running("RmsNorm"):
        y = msf.nn.RMSNorm(2, 1e-12).to_float(ms.float16)(tensor([[300, 400], [0, 0]]))
        np.testing.assert_allclose(exact(y), [[0.8485, 1.1314], [0, 0]], atol=1e-3)


@pytest.mark.parametrize(
    ("error", "named", "args"),
    [
        (TypeError, "normalized_shape", (4.0,)),
        (ValueError, "normalized_shape", ((),)),
        (ValueError, "normalized_shape", (0,)),
        (ValueError, "eps", (4, -1)),
    ],
)
def test_rms_norm_names_a_bad_argument(error, named, args):
    with pytest.raises(error, match=named):
        msf.nn.RMSNorm(*args)


@pytest.mark.parametrize(("options", "form"), [({}, "tanh"), ({"approximate": False}, "none")])
def test_gelu_forms(route, mode, options, form):
    x = normal(np.random.default_rng(0), 100, std=2)
    with route.running("Gelu"):
        assert_close(msf.nn.GELU(**options)(x), reference.gelu(exact(x), None, form)[0])


def test_constant_row_under_to_float(route, mode):
    cell = msf.nn.LayerNorm((8,), epsilon=1e-12).to_float(ms.float16)
    with route.running("LayerNorm"):
        y = cell(tensor(np.full((2, 8), 3.0)))
        assert not exact(y).any()


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_amp_treats_layer_norm_as_it_treats_stock(route, mode, level, tmp_path, monkeypatch):
    def under_amp(layer_norm):
        network = nn.SequentialCell(layer_norm((4,), epsilon=1e-5))
        return ms.amp.auto_mixed_precision(network, level)(x)

    # O1 and O2 keep it in float32, and only float32 can tell such inputs apart.
    x = tensor(np.arange(4.0)[None] + (0 if level == "O3" else 1e4))
    monkeypatch.chdir(tmp_path)  # O1 writes its rewritten source there.
    with route.running("LayerNorm"):
        ours, stock = under_amp(msf.nn.LayerNorm), under_amp(nn.LayerNorm)
        assert ours.dtype == stock.dtype
        np.testing.assert_allclose(exact(ours), exact(stock), atol=2e-3)


def test_deepcopy_and_recompute(route, mode):
    class Network(nn.Cell):
        def __init__(self):
            super().__init__()
            self.body = nn.SequentialCell(msf.nn.LayerNorm((8,), epsilon=1e-5), msf.nn.GELU())

        def construct(self, x):
            return self.body(x)

    x = normal(np.random.default_rng(0), (3, 8))
    y, norm_back = reference.layer_norm(exact(x))
    want = norm_back(reference.gelu(y, None, "tanh")[1](1)[0])[0]
    with route.running("AffineLayerNormGrad", "GeluGrad"):
        used = Network()
        used(x)
        twin = copy.deepcopy(used)
        twin.body.recompute()
        assert_close(ms.grad(twin)(x), want)
