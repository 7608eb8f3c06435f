"""The models, batches and settings, as every side gets them."""

from __future__ import annotations

import contextlib
import io
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Callable, NamedTuple

import numpy as np

BETAS = (0.9, 0.999)
ADAMW = {"lr": 2e-5, "betas": BETAS, "eps": 1e-6, "weight_decay": 0.01}
CLIP_NORM = 1.0
# LARS neither adapts nor decays a tensor with one axis.
LARS_RATE, MOMENTUM, LARS_DECAY, TRUST, LARS_EPSILON = 0.02, 0.9, 1e-4, 0.02, 1e-5
EMA_RATE = 0.01  # Large enough for the check to see the shadows move in float32.
CLASSES, NEW_TOKENS = 1000, 32

# No side drops anything, so the step that is checked is the step that is timed.
_NO_DROPOUT = {
    "google-bert/bert-base-uncased": ("attention_probs_dropout_prob", "hidden_dropout_prob"),
}


class Case(NamedTuple):
    title: str
    model: str  # Hugging Face's name for it, or mindcv's.
    shape: tuple[int, ...]
    head: str = ""  # Of a language model.
    optimizer: str | None = "AdamW"  # Or "LARS". Without one, the model generates.
    is_compiled: bool = False  # On MindSpore, the forward and backward pass: where that is faster.

    @property
    def name(self) -> str:
        if not self.optimizer:
            return f"{self.title}, a generated token"
        size = "{}x{} tokens" if self.head else "{} images"
        return f"{self.title}, {size.format(*self.shape)}"

    def settings(self) -> dict[str, float]:
        return dict.fromkeys(_NO_DROPOUT.get(self.model, ()), 0.0)

    def batch(self) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(0)
        if not self.head:
            labels = rng.integers(0, CLASSES, self.shape[0], np.int32)
            return {"images": rng.standard_normal(self.shape, np.float32), "labels": labels}
        ids = rng.integers(1000, 20000, self.shape)
        batch = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        labels = ids if self.head == "CausalLM" else np.int32(ids[:, 0] % 2)
        return {**batch, "labels": labels} if self.optimizer else batch


_SMOLLM2, _IMAGES = "HuggingFaceTB/SmolLM2-135M-Instruct", (4, 3, 224, 224)
CASES = {
    "bert": Case("BERT-base", "google-bert/bert-base-uncased", (4, 128), "NextSentencePrediction"),
    "smollm2": Case("SmolLM2-135M", _SMOLLM2, (2, 256), "CausalLM"),
    "swin": Case("Swin-T", "swin_tiny", _IMAGES, is_compiled=True),
    "resnet": Case("ResNet-50 with LARS", "resnet50", _IMAGES, optimizer="LARS"),
    "smollm2-token": Case("SmolLM2-135M", _SMOLLM2, (1, 32), "CausalLM", None),
}
DEFAULT_CASES = ("bert", "smollm2", "swin", "resnet")


class Loaded(NamedTuple):
    """A model on one side."""

    logits: Callable[[], np.ndarray]
    run: Callable[[], Any]  # Returns a step's loss once all its work is done, or a `Generated`.
    weights: Callable[[], Iterable[np.ndarray]] = tuple
    shadows: Callable[[], Iterable[np.ndarray]] = tuple


def drawn(initial: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """A vision model's weights, from its own in mindcv's order. A vector stays near its 0 or 1."""
    rng = np.random.default_rng(1)
    for values in initial:
        noise = rng.standard_normal(values.shape, np.float32)
        if values.ndim == 1:
            yield 0.02 * noise + round(float(values.mean()))
        else:
            yield values[0].size ** -0.5 * noise


class Generated(NamedTuple):
    tokens: Sequence[int]
    seconds: float  # For each token after the first.


def generate(model: Any, batch: dict[str, Any]) -> Generated:
    class Clock:
        def put(self, _: Any) -> None:
            times.append(time.perf_counter())

        def end(self) -> None: ...

    times: list[float] = []  # The first is the prompt's.
    with contextlib.redirect_stdout(io.StringIO()):  # mindone prints a line for each token.
        ids = model.generate(
            **batch, max_new_tokens=NEW_TOKENS + 1, eos_token_id=0, streamer=Clock()
        )
    return Generated(ids[0].tolist(), (times[-1] - times[1]) / (len(times) - 2))
