"""MultiheadAttention and TransformerEncoderLayer, against PyTorch in float64 and against stock."""

import warnings

import mindspore as ms
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mindspore_fused as msf
from mindspore_fused.nn._attention import say_once_that_attention_is_slow
from tests.backends import BEST_CPU
from tests.numeric import (
    assert_all_close,
    assert_close,
    exact,
    generators,
    normal,
    randomized,
    tensor,
)

torch = pytest.importorskip("torch", reason="PyTorch 2.13 needs Python 3.10")
pytestmark = pytest.mark.filterwarnings(
    "ignore:attention runs on pure ops", "ignore:Support for mism"
)

TORCH_NAMES = {"dense": "linear", "gamma": "weight", "beta": "bias"}
LAYER_KERNELS = ("AttentionSBHD", "ResidualLayerNorm", "Dense", "ActivatedDense")


def torch_name(name):
    for ours, theirs in TORCH_NAMES.items():
        name = name.replace(ours, theirs)
    return name


def twin(module, cell):
    state = {torch_name(p.name): torch.tensor(exact(p)) for p in cell.get_parameters()}
    module.double().load_state_dict(state)
    return module


def to_torch(value):
    if value is None:
        return None
    return torch.tensor(value.asnumpy() if value.dtype == ms.bool_ else exact(value))


def mask(rng, kind, shape):
    blocked = (rng.random(shape) < 0.3) & (np.arange(shape[-1]) > 0)
    return kind and (tensor(blocked, ms.bool_) if kind == "bool" else normal(rng, shape))


masks = st.sampled_from([None, "bool", "float"])
FLAGS = ("bias", "add_bias_kv", "add_zero_attn", "batch_first", "other_widths", "batched", "self")
flags = st.fixed_dictionaries(dict.fromkeys((*FLAGS, "per_head", "weights", "mean"), st.booleans()))


@given(flags, masks, masks, generators)
def test_attention_matches_pytorch(route, flags, padding_kind, mask_kind, rng):
    options = {name: flags[name] for name in ("add_bias_kv", "add_zero_attn", "batch_first")}
    kdim, vdim = (5, 7) if flags["other_widths"] else (12, 12)
    options |= {"kdim": kdim, "vdim": vdim}
    cell = randomized(msf.nn.MultiheadAttention(12, 3, has_bias=flags["bias"], **options), rng)
    module = twin(torch.nn.MultiheadAttention(12, 3, bias=flags["bias"], **options), cell)
    batch = (2,) * flags["batched"]

    def sequence(length, width):
        return normal(
            rng, (*batch, length, width) if flags["batch_first"] else (length, *batch, width)
        )

    query = sequence(4, 12)
    is_self = flags["self"] and kdim == 12
    keys = 4 if is_self else 6
    inputs = [query] * 3 if is_self else [query, sequence(6, kdim), sequence(6, vdim)]
    padding = mask(rng, padding_kind, (*batch, keys))
    attn_mask = mask(rng, mask_kind, (3 * max(batch, default=1),) * flags["per_head"] + (4, keys))
    torch_padding = to_torch(padding)
    if (padding_kind, mask_kind) == ("float", "bool"):  # Stock ORs this pair, and PyTorch adds it.
        padding *= mask(rng, "bool", padding.shape)
        torch_padding = to_torch(padding) != 0
    want = module(
        *map(to_torch, inputs), torch_padding, flags["weights"], to_torch(attn_mask), flags["mean"]
    )
    layout = "BSHD" if flags["batch_first"] and batch else "SBHD"
    with route.running(*[f"Attention{layout}"] * (not flags["weights"])):
        got = cell(*inputs, padding, flags["weights"], attn_mask, flags["mean"])
        assert_all_close(got, [t.detach().numpy() for t in want if t is not None])


def attending(need_weights):
    """Proves that the kernel ran. The weights come from pure ops."""
    return BEST_CPU.running(*["AttentionSBHD"] * (not need_weights))


@pytest.mark.parametrize("need_weights", [False, True])
def test_attention_returns_what_stock_returns(mode, need_weights):
    rng = np.random.default_rng(0)
    stock = randomized(ms.nn.MultiheadAttention(12, 3, add_bias_kv=True), rng)
    ours = msf.nn.MultiheadAttention(12, 3, add_bias_kv=True)
    assert ms.load_param_into_net(ours, stock.parameters_dict()) == ([], [])
    q, k, padding = normal(rng, (4, 2, 12)), normal(rng, (4, 2, 12)), mask(rng, "float", (2, 4))
    for key in (q, k):  # The second call must not take the first one's shortcut.
        with attending(need_weights):
            got = ours(
                query=q, key=key, value=key, key_padding_mask=padding, need_weights=need_weights
            )
            exact(got)
        ms.set_context(mode=ms.PYNATIVE_MODE)
        assert_all_close(got, exact(stock(q, key, key, padding, need_weights)), arithmetic=2e-5)
        ms.set_context(mode=mode)


@pytest.mark.parametrize("need_weights", [False, True])
def test_stocks_mask_defects_are_left_out(need_weights):
    rng = np.random.default_rng(0)
    cell, x = msf.nn.MultiheadAttention(4, 1, has_bias=False), normal(rng, (2, 2, 4))
    padding = tensor([[True, True], [False, True]], ms.bool_)
    with attending(need_weights):
        out, *weights = exact(cell(x, x, x, padding, need_weights, tensor(np.zeros((2, 2)))))
    assert not out[:, 0].any()
    np.testing.assert_allclose(out[0, 1], out[1, 1], rtol=1e-5)  # Both see the first key alone.
    assert not weights or weights[0].tolist() == [[[0, 0]] * 2, [[1, 0]] * 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"query": (3, 2, 5)}, "query must have 4 features"),
        ({"key": (3, 4)}, "key must have 2 or 3 dimensions"),
        ({"value": (4, 2, 4)}, "value must have shape"),
        ({"key_padding_mask": (3, 2)}, "key_padding_mask must have shape"),
        ({"attn_mask": (2, 3, 3)}, "attn_mask must have shape"),
    ],
)
def test_bad_shapes(arguments, message):
    shapes = {**dict.fromkeys(("query", "key", "value"), (3, 2, 4)), **arguments}
    with pytest.raises(ValueError, match=message):
        msf.nn.MultiheadAttention(4, 2)(**{k: tensor(np.zeros(s)) for k, s in shapes.items()})


def test_dropout_is_applied_and_mentioned_once(mode):
    say_once_that_attention_is_slow.function.cache_clear()
    cell, x = msf.nn.MultiheadAttention(8, 2, dropout=0.5), tensor(np.ones((40, 2, 8)))
    with BEST_CPU.running("AttentionSBHD"):
        calm = exact(cell.set_train(False)(x, x, x, None, False)[0])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        first, second = (exact(cell.set_train()(x, x, x, None, False)[0]) for _ in range(2))
        weights = exact(cell(x, x, x, None, True, None, False)[1])
    assert sum("dropout to 0" in str(warning.message) for warning in caught) == 1
    assert not np.allclose(first, calm, atol=1e-3)
    assert not np.allclose(first, second, atol=1e-3)
    assert (weights == 0).mean() == pytest.approx(0.5, abs=0.05)
    assert weights.max() == pytest.approx(2 / 40)


@pytest.mark.in_turns("mode")
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("activation", ["relu", "gelu", "tanh"])
def test_layer_and_its_gradients_match_pytorch(route, mode, activation, norm_first):
    rng = np.random.default_rng(0)
    ours, theirs = (activation,) * 2
    if activation == "tanh":
        ours, theirs = ms.nn.GELU(), torch.nn.GELU("tanh")
    cell = randomized(
        msf.nn.TransformerEncoderLayer(12, 3, 20, 0.0, ours, norm_first=norm_first), rng
    )
    module = twin(
        torch.nn.TransformerEncoderLayer(12, 3, 20, 0.0, theirs, norm_first=norm_first), cell
    )
    args = [normal(rng, (5, 2, 12)), mask(rng, "float", (5, 5)), mask(rng, "bool", (2, 5))]
    want = module(*map(to_torch, args))
    want.sum().backward()
    with route.running(*LAYER_KERNELS, "DenseWeightGrad"):
        out, grads = ms.value_and_grad(cell, None, cell.trainable_params())(*args)
        assert_close(out, want.detach().numpy(), arithmetic=1e-5)
        for p, grad in zip(cell.trainable_params(), grads):
            wanted = module.get_parameter(torch_name(p.name)).grad.numpy()
            assert_close(grad, wanted, max(np.abs(wanted).max(), 1), 2e-5)


def test_layer_loads_stocks_checkpoint(tmp_path):
    rng, path = np.random.default_rng(0), str(tmp_path / "layer.ckpt")
    options = {"activation": "gelu", "batch_first": True, "layer_norm_eps": 0.1}
    stock = randomized(ms.nn.TransformerEncoderLayer(12, 3, 20, **options), rng)
    ours = msf.nn.TransformerEncoderLayer(12, 3, 20, **options)
    ms.save_checkpoint(stock, path)
    assert ms.load_param_into_net(ours, ms.load_checkpoint(path)) == ([], [])
    x = normal(rng, (2, 5, 12))
    with BEST_CPU.running("AttentionBSHD", *LAYER_KERNELS[1:]):
        assert_close(ours(x), exact(stock(x)), arithmetic=2e-5)


@pytest.mark.parametrize("part", ["self_attn", "dense1", "norm1"])
def test_layer_calls_a_part_that_has_a_hook(mode, part):
    def doubled(cell, inputs, output):
        return (output[0] * 2,) if isinstance(output, tuple) else output * 2

    rng = np.random.default_rng(0)
    x, layers = normal(rng, (5, 2, 12)), []
    for owner in (msf.nn, ms.nn):
        layer = randomized(
            owner.TransformerEncoderLayer(12, 3, 20, 0.0, "gelu"), np.random.default_rng(0)
        )
        getattr(layer, part).register_forward_hook(doubled)
        layers.append(layer)
    ours, stock = layers
    with BEST_CPU.running(*LAYER_KERNELS[:-1], "Gelu" if part == "dense1" else "ActivatedDense"):
        assert_close(ours(x), exact(stock(x)), arithmetic=2e-5)


class Model(ms.nn.Cell):
    def __init__(self):
        super().__init__()
        self.layer = msf.nn.TransformerEncoderLayer(12, 3, 20, 0.0, "gelu")

    def construct(self, x):
        return self.layer(x)


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_layer_under_amp(mode, level, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # O1 writes its rewritten source here.
    rng = np.random.default_rng(0)
    model, x = randomized(Model(), rng), normal(rng, (5, 2, 12))
    want = exact(model(x))
    with BEST_CPU.running("AttentionSBHD", "Dense", "ActivatedDense"):
        assert_close(ms.amp.auto_mixed_precision(model, level)(x), want, arithmetic=1e-2)


def test_layer_with_dynamic_shapes(mode):
    rng = np.random.default_rng(0)
    layer = randomized(msf.nn.TransformerEncoderLayer(12, 3, 20, 0.0, "gelu"), rng)
    module = twin(torch.nn.TransformerEncoderLayer(12, 3, 20, 0.0, "gelu"), layer)
    layer.set_inputs(ms.Tensor(shape=(None, None, 12), dtype=ms.float32))
    for shape in ((5, 2, 12), (3, 4, 12)):
        x = normal(rng, shape)
        with BEST_CPU.running(*LAYER_KERNELS):
            assert_close(layer(x), module(to_torch(x)).detach().numpy(), arithmetic=1e-5)
