"""Softmax cross-entropies that are spelled out in small ops."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, nn, ops

import mindspore_fused as msf
from tests.backends import BEST_CPU
from tests.numeric import assert_all_close, exact, normal

RNG = np.random.default_rng(0)
LOGITS, PROBABILITIES = normal(RNG, (4, 10)), normal(RNG, (4, 10), mean=0.2, std=0.05)
LABELS = Tensor([3, -1, 9, 0], ms.int32)


class FromExponentials(nn.Cell):
    def __init__(self, epsilon=0):
        super().__init__()
        self.max, self.sum, self.epsilon = ops.ReduceMax(True), ops.ReduceSum(True), epsilon
        self.exp, self.log, self.one_hot = ops.Exp(), ops.Log(), ops.OneHot()

    def construct(self, logits, labels):
        exps = self.exp(logits - self.max(logits, -1))
        chosen = self.one_hot(labels, logits.shape[1], Tensor(1.0), Tensor(0.0))
        return -self.sum(self.log(exps / self.sum(exps, -1) + self.epsilon) * chosen, -1).mean()


class SoftLabels(nn.Cell):
    def construct(self, logits, targets):
        return -(ops.log_softmax(logits) * targets).sum(-1)


class Smoothed(nn.Cell):
    def __init__(self):
        super().__init__()
        self.classes, self.on, self.off = 10, Tensor(0.9), Tensor(0.1 / 9)

    def construct(self, logits, labels):
        chosen = ops.one_hot(labels, self.classes, self.on, self.off)
        return -(ops.log(ops.softmax(logits)) * chosen).sum()


class AlongTheBatch(nn.Cell):
    def construct(self, logits, targets):
        return -(ops.log_softmax(logits, 0) * targets).sum(-1)


@pytest.mark.parametrize(
    ("make", "target"),
    [(FromExponentials, LABELS), (SoftLabels, PROBABILITIES), (Smoothed, LABELS)],
)
def test_recognised(mode, make, target):
    cell = make()
    ms.set_context(mode=ms.PYNATIVE_MODE)
    want = exact(ms.value_and_grad(cell)(LOGITS, target))
    ms.set_context(mode=mode)
    assert "cross-entropy, from small ops" in msf.fuse(cell).fused[""]
    with BEST_CPU.running("CrossEntropyGrad"):
        assert_all_close(ms.value_and_grad(cell)(LOGITS, target), want, arithmetic=2e-5)


@pytest.mark.parametrize("cell", [FromExponentials(1e-8), AlongTheBatch()])
def test_look_alike_is_left_alone(cell):
    assert "formula differs" in msf.fuse(cell).skipped[""]


def test_a_target_that_broadcasts_takes_the_original_code():
    cell = SoftLabels()
    want = exact(cell(LOGITS, PROBABILITIES[:1]))
    assert msf.fuse(cell, example_inputs=(LOGITS, PROBABILITIES)).fused
    with pytest.warns(UserWarning, match="original code"):
        assert_all_close([cell(LOGITS, PROBABILITIES[:1])], [want])
