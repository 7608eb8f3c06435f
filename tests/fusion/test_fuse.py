import copy
import functools
import inspect
import itertools

import mindspore as ms
import numpy as np
import pytest
from mindspore import mint, nn

import mindspore_fused as msf
from mindspore_fused.fusion import _rules
from tests import reference
from tests.backends import BEST_CPU
from tests.fusion import converted
from tests.numeric import assert_all_close, assert_close, exact, normal, randomized

X = normal(np.random.default_rng(0), (2, 5, 12))
KERNELS = ("LayerNorm", "ResidualLayerNorm", "Gelu", "Dense", "AttentionBSHD")


class Model(nn.Cell):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(12, 3, 20, 0.0, "gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)
        self.head = nn.SequentialCell(
            nn.LayerNorm((12,), epsilon=0.1), nn.GELU(), converted.Module3()
        )
        self.act = ms.ops.gelu
        randomized(self, np.random.default_rng(0))

    def construct(self, x):
        return self.act(self.head(self.encoder(x)))


def described(model):
    cells = [
        (name, id(cell), type(cell), set(vars(cell))) for name, cell in model.cells_and_names()
    ]
    return cells, [(id(p), p.name) for p in model.get_parameters()], model.act


def launches():
    return sum(map(BEST_CPU.backend.launches, KERNELS))


def assert_same(got, want):
    assert_all_close(got, want, arithmetic=5e-5)


def test_fuse_again_and_undo(mode):
    model = Model()
    want = exact(model(X))  # In GRAPH_MODE it is compiled now.
    before = described(model)
    report = msf.fuse(model)
    layer = "encoder.layers.0"
    inside = [f"{layer}.{name}" for name in ("self_attn", "norm1", "norm2")]
    inside += [f"{layer}.{name}" for name in ("self_attn.out_proj", "dense1", "dense2")]
    assert set(report.fused) == {"act", layer, *inside, "head.0", "head.1", "head.2"}
    assert "fused 3 LayerNorm: LayerNorm" in str(report)
    assert described(model)[1] == before[1]
    with BEST_CPU.running(*KERNELS):
        assert_same([model(X)], [want])

    fused = described(model)
    again = msf.fuse(model)
    again.undo()
    assert (again.fused, again.skipped, described(model)) == ({}, {}, fused)

    report.undo()
    assert described(model) == before
    count = launches()
    assert (exact(model(X)) == want).all()
    assert launches() == count


def test_optimizer_and_ema_built_earlier_and_a_compiled_wrapper(mode):
    def train(fuses):
        model = Model()
        ema = msf.nn.EMA(model, 0.5, None, 1, warmup=None)
        optimizer = nn.SGD(model.trainable_params(), 0.01)
        step = nn.TrainOneStepCell(nn.WithLossCell(model, nn.MSELoss()), optimizer).set_train()
        step(X, X).asnumpy()
        if fuses:
            msf.fuse(model)
        count = launches()
        step(X, X).asnumpy()
        assert (launches() > count) == fuses
        assert all(cell.training for _, cell in model.cells_and_names())
        ema.update()
        return list(ema.averaged_state().values())

    assert_same(train(True), exact(train(False)))


def test_jitted_method_is_compiled_anew():
    class Jitted(Model):
        @ms.jit
        def construct(self, x):
            return self.head(x)

    model = Jitted()
    want = exact(model(X))
    msf.fuse(model)
    with BEST_CPU.running("LayerNorm"):
        assert_same([model(X)], [want])


def test_mint_cells_start_to_run(route, mode):
    model = nn.SequentialCell(mint.nn.LayerNorm(12, 0.1, bias=False), mint.nn.GELU("tanh"))
    with route.running("LayerNorm", "Gelu"):
        assert len(msf.fuse(model).fused) == 2
        assert_close(
            model(X), reference.gelu(reference.layer_norm(exact(X), eps=0.1)[0], None, "tanh")[0]
        )


@pytest.mark.parametrize(
    ("function", "form"),
    [
        (mint.nn.functional.gelu, "none"),
        (functools.partial(mint.nn.functional.gelu, approximate="tanh"), "tanh"),
        (ms.ops.GeLU(), "tanh"),
    ],
)
def test_stored_activation(mode, function, form):
    class Holder(nn.Cell):
        def construct(self, x):
            return self.act(x)

    cell = Holder()
    cell.act = function
    assert list(msf.fuse(cell).fused) == ["act"]
    with BEST_CPU.running("Gelu"):
        assert_close(cell(X), reference.gelu(exact(X), None, form)[0])


def test_subclass_is_left_alone():
    class Mine(nn.LayerNorm):
        pass

    assert "subclass of LayerNorm" in msf.fuse(Mine((3,))).skipped[""]


def test_without_kernels_only_what_gains_is_fused():
    with msf.use_backend("fallback"):
        report = msf.fuse(Model())
    assert list(report.fused) == ["head.2"]
    assert "no faster" in report.skipped["head.0"]


def test_hooks_stay(mode):
    def doubled(cell, inputs, output):
        return output * 2

    model = Model()
    handle = model.head[2].register_forward_hook(doubled)
    model.encoder.layers[0].norm2.register_forward_hook(doubled)
    want = exact(model(X))
    assert {"head.2", "encoder.layers.0.norm2"} <= set(msf.fuse(model).fused)
    with BEST_CPU.running(*KERNELS):
        assert_same([model(X)], [want])
    handle.remove()
    assert not model.head[2]._forward_hook


RECOMPUTE_OPTIONS = [{}]
if "use_reentrant" in inspect.signature(nn.Cell.recompute).parameters:  # MindSpore 2.7 lacks it.
    RECOMPUTE_OPTIONS.append({"use_reentrant": False, "early_stop": False})


@pytest.mark.parametrize("options", RECOMPUTE_OPTIONS, ids=str)
def test_recompute_stays(mode, options):
    model = Model()
    want = exact(ms.grad(model, None, model.trainable_params())(X))
    model = Model()
    model.encoder.layers[0].recompute(**options)
    msf.fuse(model)
    before = BEST_CPU.backend.launches("ResidualLayerNorm")
    assert_same(ms.grad(model, None, model.trainable_params())(X), want)
    assert BEST_CPU.backend.launches("ResidualLayerNorm") > before + 2  # The layer has two.


# O1 turns cells into rewritten subclasses, so it must come second.
@pytest.mark.parametrize(
    ("level", "order"),
    [("O1", "fuse first"), *itertools.product(["O2", "O3"], ["fuse first", "amp first"])],
)
def test_mixed_precision(mode, level, order, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # O1 writes its rewritten source here.
    model, want = Model(), exact(Model()(X))
    if order == "fuse first":
        msf.fuse(model)
    model = ms.amp.auto_mixed_precision(model, level)
    msf.fuse(model)
    with BEST_CPU.running("Gelu"):
        assert_close(model(X), want, arithmetic=3e-2)


def test_deepcopy_has_weights_of_its_own():
    model = Model()
    msf.fuse(model)
    want = exact(model(X))
    twin = copy.deepcopy(model)
    randomized(model, np.random.default_rng(1))
    with BEST_CPU.running(*KERNELS):
        assert (exact(twin(X)) == want).all()


class FusedAttention(nn.Cell):
    def __init__(self, cell):
        super().__init__()
        self.query, self.key, self.value = cell.matmul_0_w, cell.matmul_1_w, cell.matmul_2_w
        self.dropout = nn.Dropout(p=0.5)

    def construct(self, x):
        heads = (x.shape[0], x.shape[1], 3, 4)
        q, k, v = [ms.ops.matmul(x, w).reshape(heads) for w in (self.query, self.key, self.value)]
        return self.dropout(msf.ops.attention(q, k, v, layout="BSHD").reshape(x.shape))


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setattr(_rules, "_builders", {})
    return functools.partial(msf.register_fusion, converted.Attention)


def test_registered_class(mode, register):
    register(FusedAttention)
    model = nn.SequentialCell(converted.Attention()).set_train(False)
    names, want = list(model.parameters_dict()), exact(model(X))
    assert msf.fuse(model).fused == {"0": "FusedAttention"}
    assert list(model.parameters_dict()) == names
    with BEST_CPU.running("AttentionBSHD"):
        assert_same([model(X)], [want])
    assert (exact(model.set_train()(X)) == 0).any()


@pytest.mark.parametrize(
    ("builder", "error"),
    [
        (lambda cell: 1 / 0, "division by zero"),
        (lambda cell: "fast", "must return a Cell"),
        (lambda cell: nn.SequentialCell(cell), "the cell itself"),
        (lambda cell: nn.Dense(2, 2), "made Parameters"),
    ],
)
def test_failure_leaves_the_model_as_it_was(register, builder, error):
    register(builder)
    model = Model()
    model.last = converted.Attention()
    before = described(model)
    with pytest.raises(Exception, match=error):
        msf.fuse(model)
    assert described(model) == before


def test_bad_arguments():
    with pytest.raises(TypeError, match="model must be a Cell"):
        msf.fuse(nn.Dense)
    with pytest.raises(TypeError, match="cell_type"):
        msf.register_fusion(int, print)
