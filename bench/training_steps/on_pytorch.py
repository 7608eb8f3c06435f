"""The steps on PyTorch, with the models of `transformers`, set up to compute what mindcv's do."""

from __future__ import annotations

import os
from typing import Callable

import cases
import torch
import transformers
import transformers.modeling_utils  # It loads lazily, and would count as the model's memory.
from cases import CLASSES, Case, Loaded
from torch import nn
from torch.nn import functional

MINDSPORE_EPSILON = 1e-7  # Its LayerNorm's default. Its GELU's is the tanh form.


def _swin() -> nn.Module:
    """It has no SDPA, whose CPU kernel could not give the bias a gradient."""
    config = transformers.SwinConfig(
        num_labels=CLASSES, hidden_act="gelu_pytorch_tanh", drop_path_rate=0.0
    )
    model = transformers.SwinForImageClassification(config)
    for stage in model.swin.encoder.layers[:-1]:
        stage.downsample.norm.eps = MINDSPORE_EPSILON
    return model


def _resnet() -> nn.Module:
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=CLASSES))
    model.resnet.embedder.pooler = nn.MaxPool2d(3, 2, ceil_mode=True)  # mindcv pads at the end.
    for stage in model.resnet.encoder.stages:  # mindcv lists a shortcut's weights last.
        block = stage.layers[0]
        block.shortcut = block._modules.pop("shortcut")
        for block in stage.layers:  # As on MindSpore.
            nn.init.zeros_(block.layer[-1].normalization.weight)
    return model


def _adamw(weights: list[nn.Parameter]) -> Callable[[], None]:
    adamw = torch.optim.AdamW(weights, fused=True, **cases.ADAMW)

    def update() -> None:
        nn.utils.clip_grad_norm_(weights, cases.CLIP_NORM, foreach=True)
        adamw.step()

    return update


def _lars(weights: list[nn.Parameter]) -> Callable[[], None]:
    sgd = torch.optim.SGD(weights, cases.LARS_RATE, cases.MOMENTUM, fused=True)
    adapted = [w for w in weights if w.ndim > 1]

    def update() -> None:
        grads = [w.grad for w in adapted]
        of_weights, of_grads = (torch.stack(torch._foreach_norm(t)) for t in (adapted, grads))
        bounds = of_grads + cases.LARS_DECAY * of_weights + cases.LARS_EPSILON
        torch._foreach_add_(grads, adapted, alpha=cases.LARS_DECAY)
        torch._foreach_mul_(grads, (cases.TRUST * of_weights / bounds).tolist())
        sgd.step()

    return update


def load(case: Case) -> Loaded:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    batch = {name: torch.from_numpy(values) for name, values in case.batch().items()}
    batch = {name: t if t.is_floating_point() else t.long() for name, t in batch.items()}
    if case.head:
        auto = getattr(transformers, f"AutoModelFor{case.head}")
        model = auto.from_pretrained(
            case.model, dtype=torch.float32, attn_implementation="sdpa", **case.settings()
        )
    else:
        model = {"swin_tiny": _swin, "resnet50": _resnet}[case.model]()
        initial = [w.detach().numpy() for w in model.parameters()]
        for weight, values in zip(initial, cases.drawn(initial)):
            weight[...] = values
        model.to(memory_format=torch.channels_last)  # oneDNN's convolutions are faster so.
        batch["images"] = batch["images"].contiguous(memory_format=torch.channels_last)

    def forward() -> tuple[torch.Tensor, torch.Tensor]:
        if case.head:
            out = model(**batch, use_cache=False)
            return out.loss, out.logits
        logits = model(batch["images"])[0]
        return functional.cross_entropy(logits, batch["labels"]), logits

    logits = torch.no_grad()(lambda: forward()[1].numpy())
    if not case.optimizer:
        return Loaded(logits, lambda: cases.generate(model, batch))

    weights = list(model.train().parameters())
    averaged = weights + [b for name, b in model.named_buffers() if "running_" in name]
    shadows = [t.detach().clone() for t in averaged]
    update = (_lars if case.optimizer == "LARS" else _adamw)(weights)

    def step() -> float:
        loss = forward()[0]
        loss.backward()
        with torch.no_grad():
            update()
            torch._foreach_lerp_(shadows, averaged, cases.EMA_RATE)
        model.zero_grad()
        return loss.item()

    return Loaded(
        logits,
        step,
        lambda: (w.detach().numpy() for w in weights),
        lambda: (s.numpy() for s in shadows[: len(weights)]),
    )
