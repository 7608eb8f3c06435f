"""Trains a small transformer on scikit-learn's digits, with every fused op in the loop."""

from __future__ import annotations

import argparse
import statistics
import time
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn
from rich.progress import Progress
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import mindspore_fused as msf

WIDTH, HEADS, DEPTH, PATCHES = 64, 4, 2, 16
BATCH, EPOCHS = 64, 40


class Block(nn.Cell):
    def __init__(self, compute_dtype: Any) -> None:
        super().__init__()
        self.compute_dtype = compute_dtype
        self.attention_norm = msf.nn.LayerNorm((WIDTH,), epsilon=1e-5)
        self.qkv, self.project = nn.Dense(WIDTH, 3 * WIDTH), nn.Dense(WIDTH, WIDTH)
        self.mlp = nn.SequentialCell(
            msf.nn.LayerNorm((WIDTH,), epsilon=1e-5),
            nn.Dense(WIDTH, 2 * WIDTH, activation="gelu"),
            nn.Dense(2 * WIDTH, WIDTH),
        )

    def construct(self, x: Tensor) -> Tensor:
        packed = self.qkv(self.attention_norm(x)).reshape(-1, PATCHES, 3 * HEADS, WIDTH // HEADS)
        q, k, v = packed.split(HEADS, 2)
        mixed = msf.ops.attention(q, k, v, layout="BSHD", compute_dtype=self.compute_dtype)
        x = x + self.project(mixed.reshape(x.shape))
        return x + self.mlp(x)


class Transformer(nn.Cell):
    def __init__(self, compute_dtype: Any) -> None:
        super().__init__()
        self.embed = nn.Dense(16, WIDTH)
        self.position = Parameter(ms.ops.normal((PATCHES, WIDTH), 0.0, 0.5, seed=1))
        self.blocks = nn.SequentialCell([Block(compute_dtype) for _ in range(DEPTH)])
        self.norm, self.head = msf.nn.LayerNorm((WIDTH,)), nn.Dense(WIDTH, 10)

    def construct(self, patches: Tensor) -> Tensor:
        x = (self.embed(patches) + self.position).reshape(-1, WIDTH)
        return self.head(self.norm(self.blocks(x)).reshape(-1, PATCHES, WIDTH).mean(1))


class TrainStep(nn.Cell):
    def __init__(self, steps: int, compute_dtype: Any) -> None:
        super().__init__(auto_prefix=False)
        self.model = Transformer(compute_dtype)
        msf.fuse(self.model, compute_dtype=compute_dtype)  # Takes the stock Dense layers.
        self.loss = nn.WithLossCell(self.model, nn.SoftmaxCrossEntropyWithLogits(True, "mean"))
        weights = self.model.trainable_params()
        rates = nn.cosine_decay_lr(0.0, 0.2, steps, 1, steps)
        momentum = nn.Momentum(weights, rates, 0.9, weight_decay=1e-4)
        self.lars = msf.nn.LARS(momentum, coefficient=0.03, lars_filter=lambda p: p.ndim > 1)
        self.ema = msf.nn.EMA(self.model, beta=0.99, update_after_step=20, update_every=1)
        self.loss_and_grads = ms.value_and_grad(self.loss, None, self.lars.parameters)

    def construct(self, patches: Tensor, labels: Tensor) -> Tensor:
        loss, grads = self.loss_and_grads(patches, labels)
        self.lars(msf.ops.clip_by_global_norm(grads))
        self.ema.update()
        return loss


def overlapping_patches(images: np.ndarray) -> np.ndarray:
    padded = np.pad(images / 16, ((0, 0), (1, 1), (1, 1)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (4, 4), (1, 2))[:, ::2, ::2]
    return windows.reshape(-1, PATCHES, 16).astype(np.float32)


def step_times(batch: tuple[Tensor, Tensor], compute_dtype: Any, rounds: int = 30) -> list[float]:
    """Median milliseconds on the kernels and on the fallback, taking turns."""
    steps = []
    for backend in ("auto", "fallback"):
        with msf.use_backend(backend):  # Compiled code keeps this choice.
            steps.append(TrainStep(rounds + 1, compute_dtype))
            steps[-1](*batch)
    times: list[list[float]] = [[], []]
    for _ in range(rounds):
        for step, record in zip(steps, times):
            start = time.perf_counter()
            step(*batch).asnumpy()
            record.append(1000 * (time.perf_counter() - start))
    return [statistics.median(record) for record in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bfloat16", action="store_true", help="round the products' factors")
    compute_dtype = ms.bfloat16 if parser.parse_args().bfloat16 else None
    ms.set_context(mode=ms.GRAPH_MODE)
    ms.set_seed(0)
    digits = load_digits()
    data = overlapping_patches(digits.images), digits.target.astype(np.int32)
    x, x_held, y, y_held = train_test_split(*data, test_size=0.25, random_state=0)

    rng, per_epoch = np.random.default_rng(0), len(x) // BATCH
    step = TrainStep(EPOCHS * per_epoch, compute_dtype)
    with Progress() as progress:
        bar = progress.add_task("training", total=EPOCHS * per_epoch)
        for epoch in range(1, EPOCHS + 1):
            losses = []
            for rows in rng.permutation(len(x))[: per_epoch * BATCH].reshape(-1, BATCH):
                losses.append(float(step(Tensor(x[rows]), Tensor(y[rows]))))
                progress.advance(bar)
            if epoch % 5 == 0:
                progress.print(f"epoch {epoch:2}  loss {statistics.mean(losses):.4f}")

    with step.ema.averaged():
        accuracy = (step.model(Tensor(x_held)).asnumpy().argmax(1) == y_held).mean()
    print(f"Held-out accuracy of the averaged weights: {accuracy:.1%}")

    backend = msf.explain(msf.ops.gelu, Tensor(x[0])).backend
    ours, fallback = step_times((Tensor(x[:BATCH]), Tensor(y[:BATCH])), compute_dtype)
    print(f"One step: {ours:.1f} ms on {backend}, {fallback:.1f} ms on the fallback")


if __name__ == "__main__":
    main()
