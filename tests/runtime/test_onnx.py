"""An ONNX export takes pure ops by itself, and ONNX Runtime computes the right values from it."""

import importlib

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import mindspore_fused as msf
from mindspore_fused._catalog._meaning import to_bfloat16
from tests import reference
from tests.backends import BEST_CPU
from tests.numeric import assert_all_close, assert_close, exact, normal, randomized, tensor

RNG = np.random.default_rng(0)
X, RESIDUAL, WEIGHT, BIAS = (normal(RNG, shape) for shape in [(2, 3, 8), (2, 3, 8), 8, 8])


class Caller(nn.Cell):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def construct(self, *args):
        return self.function(*args)


def by_format(cell, *args, file_name):
    ms.export(cell, *args, file_name=file_name, file_format="ONNX")


@pytest.fixture
def through_onnx(tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")  # Before it loads, or it reports home.
    onnxruntime, path = importlib.import_module("onnxruntime"), str(tmp_path / "model.onnx")

    def run(cell, *args, export=ms.onnx.export):
        export(cell, *args, file_name=path)
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        feed = {slot.name: arg.asnumpy() for slot, arg in zip(session.get_inputs(), args)}
        return [ms.Tensor(result) for result in session.run(None, feed)]

    return run


@pytest.mark.filterwarnings("error:mindspore_fused")
@pytest.mark.parametrize("export", [ms.onnx.export, by_format], ids=["onnx", "by_format"])
def test_fused_model_exports_and_keeps_its_kernels(through_onnx, mode, export):
    model = randomized(nn.SequentialCell(nn.LayerNorm((8,), epsilon=0.1), nn.GELU()), RNG)
    msf.fuse(model)
    normalized = reference.layer_norm(*exact((X, model[0].gamma, model[0].beta)), 0.1)[0]
    want = reference.gelu(normalized, None, "tanh")[0]
    assert_all_close(through_onnx(model, X, export=export), [want])
    with BEST_CPU.running("LayerNorm", "Gelu"):
        assert_close(model(X), want)


@pytest.mark.parametrize("form", ["none", "tanh"])
def test_gelu(through_onnx, form):
    def both(x, bias):
        return msf.ops.gelu(x, approximate=form), msf.ops.bias_gelu(x, bias, approximate=form)

    x = tensor(np.linspace(-16, 16, 800).reshape(-1, 8))
    want = [reference.gelu(exact(x), bias, form)[0] for bias in (None, exact(BIAS))]
    assert_all_close(through_onnx(Caller(both), x, BIAS), want, scales=[1, 1])


def test_erf_form_at_the_extremes(through_onnx):
    (y,) = through_onnx(msf.nn.GELU(False), tensor([-np.inf, -1e30, 0, 2.0**100, np.inf, np.nan]))
    np.testing.assert_array_equal(exact(y), [0, 0, 0, 2.0**100, np.inf, np.nan])


@pytest.mark.parametrize("dtype", [None, ms.bfloat16], ids=str)
def test_dense(through_onnx, dtype):
    cell = msf.nn.Dense(8, 3, activation="relu", compute_dtype=dtype)
    x, weight = (to_bfloat16(exact(t)) if dtype else exact(t) for t in (X, cell.weight))
    assert_all_close(through_onnx(cell, X), [np.maximum(x @ weight.T + exact(cell.bias), 0)])


def test_residual_layer_norm(through_onnx):
    total = exact(X) + exact(RESIDUAL)
    want = reference.layer_norm(total, exact(WEIGHT), exact(BIAS))[0], total
    cell = Caller(msf.ops.residual_layer_norm)
    assert_all_close(through_onnx(cell, X, RESIDUAL, WEIGHT, BIAS), want)


def test_attention(through_onnx):
    def attention(q, k, v, mask, bias):
        return msf.ops.attention(q, k, v, mask, bias, causal="top_left", layout="BSHD")

    q, k, v, bias = (normal(RNG, s) for s in [(2, 3, 4, 8), (2, 5, 2, 8), (2, 5, 2, 8), (3, 5)])
    blocked = np.arange(5) == 0  # The first query has no key left.
    want = reference.attention(*exact((q, k, v)), blocked, exact(bias), "top_left", layout="BSHD")
    got = through_onnx(Caller(attention), q, k, v, tensor(blocked, ms.bool_), bias)
    assert_all_close(got, want[:1])


def dense(x, layer):
    return x @ exact(layer.weight).T + exact(layer.bias)


def normalize(x, layer):
    return reference.layer_norm(x, exact(layer.gamma), exact(layer.beta), layer.epsilon)[0]


def attend(x, layer):
    packed = x @ exact(layer.in_proj_weight).T + exact(layer.in_proj_bias)
    q, k, v = (t.reshape(*x.shape[:2], layer.num_heads, -1) for t in np.split(packed, 3, -1))
    return dense(reference.attention(q, k, v, layout="SBHD")[0].reshape(x.shape), layer.out_proj)


@pytest.mark.filterwarnings("ignore:attention runs on pure ops")
def test_multihead_attention(through_onnx):
    layer = randomized(msf.nn.MultiheadAttention(8, 2), RNG)
    out, _ = through_onnx(layer, X, X, X)
    assert_close(out, attend(exact(X), layer))


def test_encoder_layer(through_onnx):
    layer = randomized(nn.TransformerEncoderLayer(8, 2, 12, activation="gelu"), RNG)
    msf.fuse(layer)
    x = normalize(exact(X) + attend(exact(X), layer.self_attn), layer.norm1)
    fed = dense(reference.gelu(dense(x, layer.dense1))[0], layer.dense2)
    assert_all_close(through_onnx(layer, X), [normalize(x + fed, layer.norm2)])


def test_native_backend_names_the_cure(through_onnx):
    cell = msf.nn.GELU()
    through_onnx(cell, X)
    with msf.use_backend("native"), pytest.raises(RuntimeError, match=r'ONNX.*backend\("auto"\)'):
        through_onnx(cell, X)


def test_erf_form_in_float64_names_the_cure(through_onnx):
    with pytest.raises(TypeError, match="in float32, or in its tanh form"):
        through_onnx(msf.nn.GELU(False), X.astype(ms.float64))
