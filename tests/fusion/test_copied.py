"""Models around much-copied cells: what `fuse` does to them, and that they train."""

from dataclasses import dataclass
from functools import cache

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

import mindspore_fused as msf
from tests.backends import BEST_CPU
from tests.fusion import copied
from tests.fusion.copied import WIDTH
from tests.numeric import assert_all_close, assert_close, exact, normal, randomized, tensor

RATE, MOMENTUM, DECAY, TRUST, CLIP, BETA, STEPS = 0.25, 0.75, 0.125, 0.25, 0.5, 0.75, 3
ARITHMETIC = 2e-5  # Stock's `exp` is exact only to 5e-6.


def drawn(*shape):
    return normal(np.random.default_rng(shape), shape)


@dataclass(frozen=True)
class Case:
    model: type
    inputs: tuple
    kernels: tuple
    fused: str
    skipped: dict  # Parts of each sentence.


DENSE = ("Dense", "DenseWeightGrad")
NORM = ("LayerNorm", "AffineLayerNormGrad")
LABELS = tensor([0, 1, 0, 2], ms.int32)
CUTOFF = tensor(np.random.default_rng(0).uniform(-0.3, 1, (2, 3, 5)).clip(0))
QUANTISED = ("a subclass of Dense", "By hand: call msf.ops.dense in its construct")
CASES = {
    "rerank": Case(
        copied.RerankHead,
        (drawn(5, WIDTH),),
        DENSE,
        "dense_0 dense_7",
        {"": ("it holds a LayerNorm, but it does other work too", "msf.ops.layer_norm(")},
    ),
    "contrastive": Case(
        copied.Contrastive,
        (drawn(4, 2, WIDTH), LABELS),
        DENSE,
        "head.0 head.2",
        {"loss": ("it holds a softmax cross-entropy, but it changes its gradient",)},
    ),
    "quantised": Case(
        copied.Quantised,
        (drawn(5, WIDTH),),
        DENSE + NORM,
        "norm classifier",
        {"two_bits": QUANTISED, "eight_bits": QUANTISED},
    ),
    "mean_shift": Case(
        copied.SuperResolution, (drawn(2, 3, 4, 4),), ("Gelu", "GeluGrad"), "body.1", {}
    ),
    "speech": Case(copied.DeepSpeech, (drawn(3, 1, 6, 4),), DENSE, "fc.module.1", {}),
    "molecular": Case(
        copied.Molecular,
        (drawn(2, 3, WIDTH), drawn(2, 3, 5, WIDTH), CUTOFF),
        DENSE + NORM,
        "norm to_query to_key to_value attention.output",
        {"attention": ("it holds attention over more than four axes", "axes reshaped to one")},
    ),
}


def built(name):
    model, rng = CASES[name].model().set_train(), np.random.default_rng(0)
    for weight in model.trainable_params():
        weight.set_data(normal(rng, weight.shape, std=0.4))
    return model


def loss_and_gradients(model):
    def loss(*inputs):
        return ((model(*inputs) - 0.5) ** 2).mean()

    return ms.value_and_grad(loss, None, model.trainable_params())


def outcome(model, inputs):
    """The result, the gradients of the first input and the weights, and the model's tensors."""

    def loss(*inputs):
        out = model(*inputs)
        return ((out - 0.5) ** 2).mean(), out

    (_, out), (dx, dweights) = ms.value_and_grad(loss, 0, model.trainable_params(), True)(*inputs)
    return [out, dx, *dweights, *model.get_parameters()]


@pytest.mark.parametrize("name", CASES)
def test_fusing_keeps_results_and_gradients(name, mode):
    case, model = CASES[name], built(name)
    ms.set_context(mode=ms.PYNATIVE_MODE)
    want = exact(outcome(built(name), case.inputs))
    ms.set_context(mode=mode)
    report = msf.fuse(model, example_inputs=case.inputs)
    assert (list(report.fused), list(report.skipped)) == (case.fused.split(), list(case.skipped))
    for path, parts in case.skipped.items():
        assert [part for part in parts if part not in report.skipped[path]] == []
    assert (report.dropout, report.will_fail) == ({}, {})
    with BEST_CPU.running(*case.kernels):
        assert_all_close(outcome(model, case.inputs), want, arithmetic=ARITHMETIC)


@pytest.mark.parametrize("name", CASES)
def test_the_same_cells_are_listed_without_examples(name):
    case, report = CASES[name], msf.fuse(built(name))
    assert (list(report.fused), list(report.skipped)) == (case.fused.split(), list(case.skipped))


def test_a_contrastive_loss_is_a_cross_entropy():
    features = drawn(4, 2, WIDTH)
    loss = copied.SupConLoss(as_constant=ops.Identity())
    said = msf.fuse(loss, example_inputs=(features, LABELS)).skipped[""]
    assert said.startswith("it holds a softmax cross-entropy, but it does other work too")

    z = ops.concat(ops.unstack(loss.normalize(features), 1))
    labels, itself = np.tile(LABELS.asnumpy(), 2), np.eye(8)
    positives = (labels[:, None] == labels) - itself
    logits = z @ z.T / loss.temperature - tensor(1e4 * itself)
    with BEST_CPU.running("ReducedCrossEntropy"):
        got = msf.ops.cross_entropy(logits, tensor(positives / positives.sum(1, keepdims=True)))
        assert_close(got, exact(loss(features, LABELS)), arithmetic=ARITHMETIC)


def test_attention_of_rank_five_takes_the_line_that_the_report_gives():
    cell = copied.NeighbourAttention()
    query, key, value = drawn(2, 3, 1, WIDTH), drawn(2, 3, 5, WIDTH), drawn(2, 3, 5, WIDTH) ** 2
    faded = value * CUTOFF.expand_dims(-1)
    q, k, v = (x.reshape(6, -1, *cell.split) for x in (query, key, faded))
    with BEST_CPU.running("AttentionBSHD"):
        context = msf.ops.attention(q, k, v, (CUTOFF == 0).reshape(6, 1, 1, 5), layout="BSHD")
        want = exact(cell(query, key, value, CUTOFF))
        assert_close(cell.output(context.reshape(query.shape)), want, arithmetic=ARITHMETIC)


def test_a_norm_with_plain_tensors_keeps_its_straight_through_gradient(mode):
    class Norm(nn.Cell):
        def __init__(self):
            super().__init__()
            self.gain = drawn(WIDTH, 2)[:, 1]

        def construct(self, x):
            return x * ops.rsqrt((x * x).mean(-1, keep_dims=True) + 1e-6) * self.gain

        def bprop(self, x, out, dout):
            return (dout,)

    cell, x = Norm(), drawn(5, WIDTH)
    want = exact(cell(x))
    assert list(msf.fuse(cell).fused) == [""]
    with BEST_CPU.running("RmsNorm"):
        got = ms.value_and_grad(cell)(x)
        assert_all_close(got, [want, np.ones(x.shape)], arithmetic=ARITHMETIC)


@cache
def trained_by_formula(name, clips):
    """The losses, tensors and averages. Stock ops give the gradients, and float64 the steps."""
    model = built(name)
    weights, tensors = model.trainable_params(), list(model.get_parameters())
    losses, velocities, averages = [], [0] * len(weights), exact(tensors)
    for _ in range(STEPS):
        loss, grads = exact(loss_and_gradients(model)(*CASES[name].inputs))
        factor = min(1, CLIP / np.sqrt(sum((g**2).sum() for g in grads))) if clips else 1
        for i, (weight, g) in enumerate(zip(weights, grads)):
            w, g = exact(weight), g * factor
            if "bias" not in weight.name:
                # Without groups, stock's optimizers do not decay a norm's Parameters.
                size, decay = (
                    np.linalg.norm(w),
                    DECAY * (not weight.name.endswith(("gamma", "beta"))),
                )
                g = (g + decay * w) * TRUST * size / (np.linalg.norm(g) + decay * size + 1e-5)
            velocities[i] = MOMENTUM * velocities[i] + g
            weight.set_data(tensor(w - RATE * velocities[i]))
        losses.append(loss)
        averages = [BETA * a + (1 - BETA) * t for a, t in zip(averages, exact(tensors))]
    return losses, exact(tensors), averages


class Step(nn.Cell):
    def __init__(self, model, in_one_pass):
        super().__init__(auto_prefix=False)
        self.model, self.in_one_pass = model, in_one_pass
        self.loss_and_gradients = loss_and_gradients(model)
        self.ema = msf.nn.EMA(model, BETA, None, 1, warmup=None)
        momentum = nn.Momentum(model.trainable_params(), RATE, MOMENTUM, weight_decay=DECAY)
        lars = msf.nn.LARS(momentum, coefficient=TRUST)
        self.optimizer = (
            msf.nn.FusedOptimizer(lars, clip_norm=CLIP, ema=self.ema) if in_one_pass else lars
        )

    def construct(self, *inputs):
        loss, grads = self.loss_and_gradients(*inputs)
        self.optimizer(grads)
        if not self.in_one_pass:
            self.ema.update()
        return loss


@pytest.mark.in_turns("mode")
@pytest.mark.parametrize("in_one_pass", [True, False], ids=["FusedOptimizer", "LARS and EMA"])
@pytest.mark.parametrize("name", CASES)
def test_trains(name, in_one_pass, mode):
    ms.set_context(mode=ms.PYNATIVE_MODE)
    losses, tensors, averages = trained_by_formula(name, in_one_pass)
    ms.set_context(mode=mode)
    case, model = CASES[name], built(name)
    msf.fuse(model)
    step = Step(model, in_one_pass)
    kernels = ("GlobalNorm", "LarsStepEma") if in_one_pass else ("LarsUpdate", "EmaUpdate")
    with BEST_CPU.running(*case.kernels, *kernels):
        got = [exact(step(*case.inputs)) for _ in range(STEPS)]
        np.testing.assert_allclose(got, losses, rtol=ARITHMETIC)
        with step.ema.averaged():
            assert_all_close(list(model.get_parameters()), averages, arithmetic=ARITHMETIC)
        assert_all_close(list(model.get_parameters()), tensors, arithmetic=ARITHMETIC)


def test_weights_that_are_quantised_by_set_data_around_each_gradient():
    """TernaryBERT's loop. It moves the weight to other memory, twice in each step."""
    x, quantiser = drawn(5, WIDTH), copied.Ternary()
    inside, plain = copied.QuantDense(WIDTH, 4, quantiser), nn.Dense(WIDTH, 4)
    for model in (inside, plain):
        randomized(model, np.random.default_rng(0))
    msf.fuse(plain)
    reference, step = Step(inside, True), Step(plain, True)
    for _ in range(STEPS):
        reference(x)
    with BEST_CPU.running(*DENSE, "LarsStepEma"):
        for _ in range(STEPS):
            latent = ms.Parameter(plain.weight, "latent")
            plain.weight.set_data(quantiser(plain.weight))
            _, grads = step.loss_and_gradients(x)
            plain.weight.set_data(latent)
            step.optimizer(grads)
        want = exact([*inside.get_parameters(), *reference.ema.ema_params])
        assert_all_close([*plain.get_parameters(), *step.ema.ema_params], want)
