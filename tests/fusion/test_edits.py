"""A fused Cell follows whatever the stock one follows."""

import pickle
import sys

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, nn

import mindspore_fused as msf
from tests.backends import BEST_CPU
from tests.fusion import converted
from tests.fusion import converted_attention as attention
from tests.fusion.converted_attention import KEPT, MASK, X
from tests.fusion.edits import assert_twins_agree
from tests.numeric import assert_close, exact, normal
from tests.processes import run

ROWS = ("Module3", "WithCast", "Nested", "InPlace", "LayerNorm", "TensorConstants", "FromChildren")
CELLS = {
    **{name: lambda name=name: (getattr(converted, name)(), {"x": X}) for name in ROWS},
    "WithCast": lambda: (converted.WithCast(), {"hidden": X}),
    "FromOnnx": lambda: (attention.FromOnnx(), {"x": X, "x0": MASK}),
    "WithDense": lambda: (attention.WithDense(), {"x": X, "mask": MASK}),
    "Attention": lambda: (converted.Attention(), {"x": X}),
    "Cross": lambda: (attention.Cross(), {"x": X[:, :3], "memory": X, "kept_mask": KEPT}),
    "SequenceFirst": lambda: (attention.SequenceFirst(), {"x": X}),
    "nn.LayerNorm": lambda: (nn.LayerNorm((12,)), {"input_x": X}),
    "nn.GELU": lambda: (nn.GELU(), {"x": X}),
    "nn.MultiheadAttention": lambda: (
        nn.MultiheadAttention(12, 3, batch_first=True),
        {"query": X, "key": X * 2, "value": X * 3, "key_padding_mask": None, "need_weights": False},
    ),
    "nn.TransformerEncoderLayer": lambda: (
        nn.TransformerEncoderLayer(12, 3, 20, 0.0, "gelu", batch_first=True),
        {"src": X, "src_mask": None, "src_key_padding_mask": KEPT == 0},
    ),
}


@pytest.mark.without_queues
@pytest.mark.filterwarnings("ignore:.*original code")
@pytest.mark.parametrize("name", CELLS)
def test_random_edits(name):
    assert_twins_agree(CELLS[name], 5e-2 if name == "FromOnnx" else 2e-4)


@pytest.mark.without_queues
@pytest.mark.filterwarnings("ignore:.*original code")
def test_random_edits_of_a_cell_that_needs_example_inputs():
    hidden = normal(np.random.default_rng(0), (3, 4, 12))
    assert_twins_agree(
        lambda: (attention.FixedBatch(), {"hidden": hidden}), 5e-2, example_inputs=(hidden,)
    )


def test_new_weights_stay_on_the_kernel(mode):
    stock, cell = converted.InPlace(), converted.InPlace()
    msf.fuse(cell)
    for twin in (stock, cell):
        twin.register_buffer("gain", X[0, 0].copy())
    with BEST_CPU.running("LayerNorm"):
        assert_close(cell(X), exact(stock(X)), arithmetic=2e-5)


def test_layer_norm_reads_its_op_as_stock_does(mode):
    def edited():
        ignored, followed = nn.LayerNorm((12,)), nn.LayerNorm((12,))
        ignored.epsilon, followed.layer_norm = 0.5, ms.ops.LayerNorm(-1, -1, 0.5)
        return nn.SequentialCell(followed, ignored), followed

    (stock, stock_part), (model, part) = edited(), edited()
    msf.fuse(model)
    with BEST_CPU.running("LayerNorm"):
        assert_close(model(X), exact(stock(X)), arithmetic=2e-5)
        assert_close(part(X), exact(stock_part(X)), arithmetic=2e-5)


def test_layer_calls_its_attention_by_keyword():
    layer, seen = nn.TransformerEncoderLayer(12, 3, 20, 0.0), []
    layer.self_attn.register_forward_pre_hook(
        lambda cell, args, kwargs: seen.append((len(args), set(kwargs))), with_kwargs=True
    )
    layer(X)
    msf.fuse(layer)
    layer(X)
    assert seen == [(3, {"attn_mask", "key_padding_mask", "need_weights"})] * 2


@pytest.mark.parametrize("value", [1, 0.25, -10000])
def test_float_padding_beside_a_bool_mask_blocks(mode, value):
    cell = nn.MultiheadAttention(12, 3, batch_first=True)
    args = (X, X, X, (1 - KEPT) * value, False, Tensor(np.triu(np.ones((5, 5), bool), 1)))
    want = exact(cell(*args)[0])
    msf.fuse(cell)
    with BEST_CPU.running("AttentionBSHD"):
        assert_close(cell(*args)[0], want, arithmetic=2e-5)


@pytest.mark.slow
def test_pickle_runs_on_the_kernels_in_another_process(tmp_path):
    model = nn.SequentialCell(nn.GELU(), converted.InPlace(), converted.Attention())
    msf.fuse(model)
    (tmp_path / "model").write_bytes(pickle.dumps((model, X.asnumpy(), exact(model(X)))))
    script = f"""
import pickle, mindspore as ms
from tests.backends import BEST_CPU
model, x, want = pickle.load(open({str(tmp_path / "model")!r}, "rb"))
with BEST_CPU.running("Gelu", "LayerNorm", "AttentionBSHD"):
    print(abs(model(ms.Tensor(x)).asnumpy() - want).max())
"""
    assert float(run(sys.executable, "-c", script).stdout) < 1e-4
