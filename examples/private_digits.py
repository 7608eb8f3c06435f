"""Trains a classifier of scikit-learn's digits with differential privacy, at a stated epsilon."""

from __future__ import annotations

import argparse
import math

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn
from scipy.stats import binom
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import mindspore_fused as msf

STEPS, SAMPLE_RATE, NOISE_MULTIPLIER, DELTA = 100, 0.2, 1.75, 1e-5
ROWS = 384  # Of every batch. It holds 269 examples on average, and the rest is padding.


class MaskedLoss(nn.Cell):
    def __init__(self, model: nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self.model, self.loss = model, msf.nn.CrossEntropyLoss(reduction="none")

    def construct(self, x: Tensor, labels: Tensor, is_real: Tensor) -> Tensor:
        return (self.loss(self.model(x), labels) * is_real).mean()


def poisson_batch(rng: np.random.Generator, *columns: np.ndarray) -> list[Tensor]:
    """The sampling that `epsilon` assumes, but for a draw that does not fit, which is cut."""
    drawn = np.flatnonzero(rng.random(len(columns[0])) < SAMPLE_RATE)[:ROWS]
    rows = rng.permutation(ROWS)[: len(drawn)]
    batch = []
    for column in (*columns, np.ones(len(columns[0]), np.float32)):
        padded = np.zeros((ROWS, *column.shape[1:]), column.dtype)
        padded[rows] = column[drawn]
        batch.append(Tensor(padded))
    return batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--seed", type=int, help="repeat a run; whoever knows it can undo the noise"
    )
    seed = parser.parse_args().seed
    ms.set_context(mode=ms.GRAPH_MODE)
    digits = load_digits()
    # Each image is centred by itself. Statistics of the whole set would cost privacy.
    images = (digits.data - digits.data.mean(1, keepdims=True)).astype(np.float32) / 16
    data = images, digits.target.astype(np.int32)
    x, x_held, y, y_held = train_test_split(*data, test_size=0.25, random_state=0)

    model = msf.nn.Dense(64, 10, "zeros", "zeros")
    optimizer = msf.nn.FusedOptimizer(nn.Momentum(model.trainable_params(), 0.5, 0.9))
    noise = msf.train.AdaGaussianRandom(1.0, NOISE_MULTIPLIER, decay_policy=None, seed=seed)
    step = msf.train.PrivateTrainOneStepCell(MaskedLoss(model), optimizer, 1.0, noise_mech=noise)
    rng = np.random.default_rng(seed)
    for _ in range(STEPS):
        step(*poisson_batch(rng, x, y))  # Its loss is not private, and so is not printed.

    accuracy = (model(Tensor(x_held)).asnumpy().argmax(1) == y_held).mean()
    # A run that differs from the assumed one with probability p adds (1 + e^epsilon) p to delta.
    epsilon = step.epsilon(0.99 * DELTA, SAMPLE_RATE)
    ever_cut = STEPS * binom.sf(ROWS, len(x) + 1, SAMPLE_RATE)
    if (1 + math.exp(epsilon)) * ever_cut > 0.01 * DELTA:
        raise SystemExit("Draws are cut too often for this delta: raise ROWS")
    print(f"Held-out accuracy: {accuracy:.1%}, at epsilon {epsilon:.2f} and delta {DELTA:g}")


if __name__ == "__main__":
    main()
