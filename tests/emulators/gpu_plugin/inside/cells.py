"""EMA, LARS and `fuse`. What passes through a stock kernel has launch counts, but no values."""

import copy

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import mindspore_fused as msf
from mindspore_fused.ops._copy import copy_into
from tests import reference
from tests.emulators.gpu_plugin import device as gpu
from tests.numeric import FLOATS, assert_close, exact, normal, parameter, randomized, tensor

RNG = np.random.default_rng(0)
each_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)


class Model(nn.Cell):
    def __init__(self, dtype=ms.float32):
        super().__init__()
        self.w = ms.Parameter(tensor([1, 2], dtype))
        self.become([1, 2])

    def become(self, values):
        self.w.set_data(tensor(values, self.w.dtype))
        self.register_buffer("mean", tensor(values, self.w.dtype))
        self.register_buffer("count", tensor(values, ms.int32))

    def values(self):
        return np.array(exact([self.w, self.mean, self.count])).tolist()


def halving(model):
    return msf.nn.EMA(model, 0.5, update_after_step=None, update_every=1, warmup=None)


@each_dtype
def test_ema_averages_and_swaps(dtype):
    model = Model(dtype)
    ema = halving(model)
    model.become([3, 6])
    with gpu.running("EmaUpdate"):
        ema.update()
    with gpu.running("Copy"), ema.averaged():
        assert model.values() == [[2, 4], [2, 4], [3, 6]]
    assert model.values() == [[3, 6]] * 3


def test_ema_warms_up():
    model, want = Model(), 0
    ema = msf.nn.EMA(model, update_after_step=2, update_every=1, power=1.0)
    for step in range(1, 9):
        model.become([step, step])
        ema.update()
        want += (step - want) / max(step - 2, 1)
        assert_close(ema.averaged_state()["w"], [want, want])


LOADERS = {
    "load_param_into_net": lambda ema, saved: ms.load_param_into_net(ema, saved.parameters_dict()),
    "load_state_dict": lambda ema, saved: ema.load_state_dict(saved.state_dict(), strict=False),
}


@pytest.mark.parametrize("loader", LOADERS)
def test_ema_forgets_its_counters_when_it_is_loaded(loader):
    model = Model()
    ema, saved = halving(model), halving(Model())
    saved.beta = 0.75
    for each in (ema, saved, saved, saved):
        each.update()
    LOADERS[loader](ema, saved)
    model.become([5, 6])
    ema.update()
    assert ema.step.asnumpy() == 4
    assert_close(ema.averaged_state()["w"], [2, 3])


def test_a_copy_of_an_ema_counts_alone():
    ema = halving(Model())
    ema.update()
    twin = copy.deepcopy(ema)
    twin.update()
    assert (ema.step.asnumpy(), twin.step.asnumpy()) == (1, 2)


def test_eager_ema_follows_a_compiled_one():
    model = Model()
    ema = halving(model)
    ema.update()

    @ms.jit
    def compiled():
        return ema()

    with gpu.running("EmaUpdate"):
        compiled()
    # The graph counts with stock kernels, so this stands in for what they would have written.
    copy_into((ema._step, ema._schedule_phase), (tensor(7, ms.int32), tensor(1, ms.int32)))
    ema.update()
    assert ema.step.asnumpy() == 8


@each_dtype
def test_lars(mode, dtype):
    w, grad = parameter(RNG.normal(size=40), dtype), normal(RNG, 40, dtype)
    lars = msf.nn.LARS(nn.Momentum([w], 2.0, 0.9, weight_decay=0.1), coefficient=0.1)
    for _ in range(2):
        before = exact([w, grad, lars.opt.moments[0]])
        want, _ = reference.lars(*before, 2.0, weight_decay=0.1, coefficient=0.1)
        with gpu.running("LarsUpdate"):
            lars((grad,))
        assert_close(w, want)


def test_lars_over_adam(mode):
    lars = msf.nn.LARS(nn.Adam([parameter([1, 2])]))
    with gpu.running("LarsScale"):
        lars((tensor([1, 1]),))


def test_fused_layers(mode):
    model = randomized(nn.SequentialCell(nn.LayerNorm((12,), epsilon=0.1), nn.GELU()), RNG)
    x = normal(RNG, (5, 12))
    normed, _ = reference.layer_norm(exact(x), *exact(model.trainable_params()), 0.1)
    assert set(msf.fuse(model).fused) == {"0", "1"}
    with gpu.running("LayerNorm", "Gelu"):
        assert_close(model(x), reference.gelu(normed, approximate="tanh")[0])


def test_fused_encoder_layer(mode):
    model = nn.SequentialCell(nn.TransformerEncoderLayer(16, 2, 20, 0.0, "gelu", batch_first=True))
    msf.fuse(model)
    with gpu.running("AttentionBSHD", "ResidualLayerNorm", "Gelu"):
        assert model(normal(RNG, (2, 5, 16))).shape == (2, 5, 16)


@pytest.mark.parametrize("dtype", [ms.float32, ms.float16, ms.bfloat16], ids=str)
def test_dense_finds_a_product_and_takes_our_activation(dtype):
    x, weight, bias = (normal(RNG, shape, dtype) for shape in ((2, 5, 16), (8, 16), (8,)))

    @ms.jit
    def dense(x, weight, bias):
        return msf.ops.dense(x, weight, bias, activation="gelu")

    with gpu.running("Gelu"):
        y = dense(x, weight, bias)
        assert (y.asnumpy().shape, y.dtype) == ((2, 5, 8), dtype)
