"""What `fuse` says it left, and what reading a model costs and touches."""

import os

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

import mindspore_fused as msf
from mindspore_fused.fusion.reading import graph, recognise
from tests.backends import BEST_CPU
from tests.fusion import converted
from tests.fusion import converted_attention as attention
from tests.fusion.converted_attention import MASK, X
from tests.fusion.edits import beside_dense
from tests.numeric import exact


class Head(nn.Cell):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Dense(12, 12), nn.Dense(12, 2)

    def construct(self, x):
        u = self.first(x)
        u = u - u.mean(-1, keep_dims=True)
        return self.last(u / ops.sqrt((u * u).mean(-1, keep_dims=True) + 1e-5))


class Mlp(Head):
    def construct(self, x):
        return self.last(ops.gelu(self.first(x)))


class FusedByHand(Head):
    def construct(self, x):
        return self.last(msf.ops.gelu(self.first(x)))


class Classifier(Head):
    def construct(self, x):
        return ops.softmax(self.last(ops.tanh(ops.matmul(x, self.first.weight))).mean(1))


class Pooling(nn.Cell):
    def construct(self, query, memory):
        return ops.bmm(ops.softmax(ops.bmm(query, memory.swapaxes(1, 2))), memory)


class WeighedLoss(nn.Cell):
    def construct(self, logits, targets):
        return -(ops.log_softmax(logits) * targets).sum(-1) * targets.sum(-1)


class StoppedLoss(nn.Cell):
    def construct(self, logits, targets):
        shifted = logits - ops.stop_gradient(ops.amax(logits, 1, True))
        return -(targets * (shifted - ops.log(ops.exp(shifted).sum(1, keepdims=True)))).sum()


class BinaryLoss(nn.Cell):
    def construct(self, logits, targets):
        return (targets * ops.log(1 + ops.exp(-logits))).sum()


class OffsetRms(converted.RootMeanSquare):
    def construct(self, x):
        return x * ops.rsqrt((x * x).mean(-1, keep_dims=True) + 1e-6) * (1 + self.weight)


class Spread(nn.Cell):
    def construct(self, x):
        return ops.sqrt(((x - x.mean()) ** 2).mean())


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (Head, "holds a LayerNorm, but it does other work too. By hand: msf.ops.layer_norm("),
        (Mlp, "holds a GELU, but it does other work too. By hand: msf.ops.gelu("),
        (Pooling, "By hand: msf.ops.attention("),
        (OffsetRms, "holds an RMSNorm, but its formula differs. By hand: msf.ops.rms_norm("),
        (WeighedLoss, "holds a softmax cross-entropy, but its formula differs"),
        (StoppedLoss, "holds a softmax cross-entropy, but it changes its gradient"),
        (BinaryLoss, None),
        (Spread, None),
        (FusedByHand, None),
        (Classifier, None),
    ],
)
def test_what_is_left_is_listed_once(make, said):
    class Outer(nn.Cell):
        def __init__(self):
            super().__init__()
            self.inner = make()

        def construct(self, x):
            return self.inner(x)

    report = msf.fuse(Outer())
    assert (beside_dense(report), list(report.skipped)) == ([], ["inner"] if said else [])
    assert not said or said in report.skipped["inner"]


def test_groups_by_class():
    cells = [nn.GELU() for _ in range(6)] + [Head(), Head(), nn.MultiheadAttention(12, 3, 0.1)]
    lines = str(msf.fuse(nn.CellList(cells))).splitlines()
    assert lines[:3] == ["12 fused, 2 skipped", "  fused 6 GELU: GELU", "      0, 1, 2, and 3 more"]
    assert [line.partition(":")[0].strip() for line in lines[3:]] == [
        "fused 5 Dense",
        "6.first, 6.last, 7.first, and 2 more",
        "fused 1 MultiheadAttention",
        "8",
        "skipped 2 Head",
        "6, 7",
        "dropout in 1 MultiheadAttention",
        "8",
    ]


def test_attention_dropout_off_leaves_the_other_dropouts(mode):
    layer = nn.TransformerEncoderLayer(12, 3, 20, 0.5).set_train()
    report = msf.fuse(layer, attention_dropout=False)
    assert list(report.dropout) == ["self_attn"]
    with BEST_CPU.running("AttentionSBHD"):
        assert (exact(layer(X)) != exact(layer(X))).any()
    report.undo()
    assert layer.self_attn.dropout == 0.5


class Layer(nn.Cell):
    def __init__(self, index):
        super().__init__()
        self.attention, self.norm = attention.WithDense(0.1), converted.Module3()
        self.attention.index = self.norm.index = index  # Their code never reads it.

    def construct(self, x):
        return self.norm(x + self.attention(x, MASK))


@pytest.mark.without_queues
def test_a_deep_model_compiles_no_more_than_one_layer(monkeypatch):
    def compilations(layers):
        compiled = []
        monkeypatch.setattr(recognise, "_known", {})
        monkeypatch.setattr(graph, "mind_ir", lambda *a: compiled.append(a) or mind_ir(*a))
        model = nn.SequentialCell([Layer(index) for index in range(layers)])
        assert len(beside_dense(msf.fuse(model))) == 2 * layers
        return len(compiled)

    mind_ir = graph.mind_ir
    ms.set_seed(0)  # Now each Dropout has a seed of its own.
    assert 0 < compilations(24) == compilations(1)


def test_reading_leaves_no_trace(mode, capfd, monkeypatch, tmp_path):
    class Counting(nn.Cell):
        def __init__(self):
            super().__init__()
            self.calls, self.seen = 0, ms.Parameter(ms.Tensor(0.0), requires_grad=False)

        def construct(self, x):
            self.calls += 1
            ops.assign_add(self.seen, ms.Tensor(1.0))
            return x

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(recognise, "_known", {})
    parts = [Counting(), nn.BatchNorm1d(4), nn.Dropout(p=0.5), attention.FixedBatch()]
    model = nn.SequentialCell(parts).set_train()

    def state():
        values = [(p.name, p.asnumpy().tobytes()) for p in model.get_parameters()]
        seeds = ms.get_rng_state().asnumpy().tobytes(), np.random.get_state()[1].tobytes()
        return values, seeds, parts[0].calls, parts[1].training, dict(os.environ)

    before = state()
    capfd.readouterr()
    assert not msf.fuse(model).fused  # Its guesses fail to compile.
    assert msf.fuse(model, example_inputs=ops.ones((3, 4, 12))).fused
    assert (state(), capfd.readouterr(), list(tmp_path.iterdir())) == (before, ("", ""), [])


def test_bad_examples_leave_the_model_as_it_was():
    model = nn.SequentialCell(nn.GELU(), nn.Dense(3, 3))
    with pytest.raises(ValueError, match="fails on example_inputs"):
        msf.fuse(model, example_inputs=X)
    assert type(model[0]) is nn.GELU
    with pytest.raises(TypeError, match="example_inputs must be"):
        msf.fuse(model, example_inputs=X.asnumpy())
    with pytest.raises(TypeError, match="attention_dropout must be a bool"):
        msf.fuse(model, attention_dropout=0.1)


def test_says_what_will_still_fail():
    layers = ms.mint.nn
    model = nn.CellList([layers.Embedding(3, 4), layers.BatchNorm2d(3), layers.LayerNorm(4)])
    first, second = msf.fuse(model).will_fail.items()
    assert first == (
        "0",
        "mint's Embedding has no CPU kernel. Call msf.add_missing_cpu_ops() first",
    )
    assert second[1].endswith("Use mindspore.nn.BatchNorm2d instead")
    handle = msf.add_missing_cpu_ops()
    try:
        assert list(msf.fuse(model).will_fail) == ["1"]
    finally:
        handle.undo()
