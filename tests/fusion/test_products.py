"""Dense layers, and `compute_dtype`."""

import copy
from unittest import mock

import mindspore as ms
import numpy as np
import pytest
from mindspore import mint, nn

import mindspore_fused as msf
from mindspore_fused._catalog._meaning import to_bfloat16
from mindspore_fused.fusion import _products
from tests.backends import BEST_CPU, FALLBACK
from tests.numeric import assert_all_close, assert_close, exact, normal, randomized, tensor

X = normal(np.random.default_rng(0), (2, 5, 12))
LAYERS = pytest.mark.parametrize("kind", [nn.Dense, mint.nn.Linear], ids=["Dense", "Linear"])


def product(cell, convert=lambda values: values):
    return convert(exact(X)) @ convert(exact(cell.weight)).T + exact(cell.bias)


@LAYERS
def test_precision_is_set_kept_ended_and_undone(mode, kind):
    cell = kind(12, 7)
    with BEST_CPU.running("Dense"):
        assert msf.fuse(cell).fused == {"": "Dense"}
        assert_close(cell(X), product(cell))
        assert "bfloat16 factors in 1 cell" in str(msf.fuse(cell, compute_dtype=ms.bfloat16))
        assert_close(cell(X), product(cell, to_bfloat16))
        msf.fuse(cell)
        assert_close(copy.deepcopy(cell)(X), product(cell, to_bfloat16))
        report = msf.fuse(cell, compute_dtype=ms.float32)
        assert_close(cell(X), product(cell))
        report.undo()
        assert_close(cell(X), product(cell, to_bfloat16))


def test_undoing_an_earlier_fuse_takes_the_precision_along():
    cell = nn.Dense(12, 7)
    first = msf.fuse(cell)
    msf.fuse(cell, compute_dtype=ms.bfloat16)
    assert "compute_dtype=bfloat16" in repr(cell)
    first.undo()
    msf.fuse(cell)
    assert "compute_dtype" not in repr(cell)
    assert_close(cell(X), product(cell))


def test_equal_layers_keep_their_own_precision_in_one_model(mode):
    class Three(nn.Cell):
        def __init__(self):
            super().__init__()
            self.stock, self.wide = nn.Dense(12, 7), msf.nn.Dense(12, 7)
            self.narrow = msf.nn.Dense(12, 7, compute_dtype=ms.bfloat16)

        def construct(self, x):
            return self.stock(x), self.wide(x), self.narrow(x)

    model = Three()
    with BEST_CPU.running("Dense"):
        want = [product(model.stock), product(model.wide), product(model.narrow, to_bfloat16)]
        assert_all_close(model(X), want)


def test_a_block_trains_in_bfloat16_on_float32_weights(mode):
    class Gradients(nn.Cell):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(12, 3, 20, 0.0, "gelu", batch_first=True)
            self.layer = randomized(layer, np.random.default_rng(0))
            self.weights = ms.ParameterTuple(layer.trainable_params())

        def loss(self, x):
            return (self.layer(x) * x).sum()

        def construct(self, x):
            return ms.grad(self.loss, None, self.weights)(x)

    model = Gradients()
    want = exact(model(X))
    msf.fuse(model, compute_dtype=ms.bfloat16)
    with BEST_CPU.running("NarrowAttention", "NarrowAttentionGrad", "ActivatedDense"):
        got = model(X)
        assert {gradient.dtype for gradient in got} == {ms.float32}
        assert_all_close(got, want, arithmetic=5e-2)
    assert np.abs(exact(got[0]) - want[0]).max() > 1e-3 * np.abs(want[0]).max()


@LAYERS
def test_to_float_gives_stocks_dtype(mode, kind):
    cell = kind(12, 7).to_float(ms.float16)
    msf.fuse(cell)
    with BEST_CPU.running("Dense"):
        y = cell(X)
        assert y.dtype == ms.float16
        assert_close(y, product(cell), arithmetic=2e-3)


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_amp(mode, level):
    model = nn.SequentialCell(nn.Dense(12, 7, activation="relu"), nn.Dense(7, 3))
    want = exact(model(X))
    msf.fuse(model)
    with BEST_CPU.running("Dense", "ActivatedDense"):
        assert_close(ms.amp.auto_mixed_precision(model, level)(X), want, arithmetic=4e-3)


def test_it_follows_later_edits(mode):
    def fused(edit):
        cell = nn.Dense(2, 2, tensor([[1, 2], [-3, 1]]), "ones", activation="relu")
        msf.fuse(cell)
        edit(cell)
        return exact(cell(tensor([[1, 1]]))).tolist()

    def negate(cell, inputs, output):
        return -output

    assert fused(lambda cell: None) == [[4, 0]]
    assert fused(lambda cell: setattr(cell, "activation", nn.LeakyReLU(0.5))) == [[4, -0.5]]
    assert fused(lambda cell: setattr(cell, "activation_flag", False)) == [[4, -1]]
    assert fused(lambda cell: setattr(cell, "has_bias", False)) == [[3, 0]]
    assert fused(lambda cell: setattr(cell, "matmul", ms.ops.MatMul())) == [[0, 4]]
    if mode == ms.PYNATIVE_MODE:
        assert fused(lambda cell: cell.activation.register_forward_hook(negate)) == [[-4, 0]]


def test_integers_stay_with_stock():
    cell = nn.Dense(2, 1, tensor([[1, 2]], ms.int32), has_bias=False, dtype=ms.int32)
    msf.fuse(cell)
    assert cell(tensor([[3, 4]], ms.int32)).asnumpy().tolist() == [[11]]


def test_a_fused_network_keeps_its_forward_derivative():
    model = nn.SequentialCell(nn.Dense(12, 7, activation="relu"), nn.Tanh(), nn.Dense(7, 3))
    want = exact(ms.jvp(copy.deepcopy(model), X, X)[1])
    msf.fuse(model)
    with BEST_CPU.running("Dense"):
        assert_close(ms.jvp(model, X, X)[1], want, arithmetic=1e-5)


def test_the_report_says_what_was_left():
    class Scaled(nn.Dense):
        def construct(self, x):
            return 2 * super().construct(x)

    assert "subclass msf.nn.Dense" in msf.fuse(Scaled(2, 2)).skipped[""]
    with FALLBACK.selected():
        report = msf.fuse(nn.Dense(2, 2), compute_dtype=ms.bfloat16)
    assert "no faster" in report.skipped[""]
    assert "compute_dtype was left out" in str(report)
    with mock.patch.object(_products, "is_on_cpu", return_value=False):
        assert str(msf.fuse(nn.Dense(2, 2))) == "0 fused, 0 skipped"


def test_a_wrong_compute_dtype_changes_nothing():
    cell = nn.Dense(2, 2)
    with pytest.raises(ValueError, match="compute_dtype must be"):
        msf.fuse(cell, compute_dtype=ms.float16)
    assert type(cell) is nn.Dense
