"""The steps on MindSpore, with mindone's and mindcv's models, stock or fused."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Callable

import cases
import mindspore as ms
from cases import Case, Loaded
from mindspore import nn, ops

import mindspore_fused as msf
from mindspore_fused._runtime import machine

Tensors = Sequence[ms.Tensor]
Update = Callable[[Tensors], Any]  # All that follows the gradients.


def _model(case: Case) -> nn.Cell:
    if case.head:
        import mindone.transformers

        msf.add_missing_cpu_ops()  # For stock too: without them these models do not even load.
        auto = getattr(mindone.transformers, f"AutoModelFor{case.head}")
        return auto.from_pretrained(case.model, **case.settings())

    from mindcv.models import create_model
    from mindcv.models.layers import DropPath
    from mindcv.models.resnet import Bottleneck

    model = create_model(case.model)
    for _, cell in model.cells_and_names():
        if isinstance(cell, DropPath):
            cell.keep_prob = 1.0  # swin_tiny takes no other rate than its own.
        elif isinstance(cell, Bottleneck):
            # As is usual with LARS. Else the gradients are too chaotic to compare.
            cell.bn3.gamma.set_data(ops.zeros(cell.bn3.gamma.shape))
    weights = model.trainable_params()
    for weight, values in zip(weights, cases.drawn(w.asnumpy() for w in weights)):
        weight.set_data(ms.Tensor(values))
    return model


def _statistics(model: nn.Cell) -> list[ms.Parameter]:
    """BatchNorm's, which are averaged too. Swin's constants, also Parameters, are not."""
    return [p for p in model.get_parameters() if "moving_" in p.name]


def _stock_adamw(weights: ms.ParameterTuple) -> Update:
    """The kernel of `nn.Adam` after a decay, which is the fastest way to PyTorch's AdamW.

    `mint`'s has no CPU kernel, `nn.AdamWeightDecay` has no bias correction, and `experimental`'s
    takes several times as long, and gigabytes more.
    """
    adam, steps = ops.Adam(), itertools.count(1)
    moments = [weights.clone(prefix, "zeros") for prefix in ("first", "second")]
    rate, epsilon, decay = (cases.ADAMW[key] for key in ("lr", "eps", "weight_decay"))

    def update(grads: Tensors) -> None:
        step = next(steps)
        powers = [beta**step for beta in cases.BETAS]
        corrected = epsilon * (1 - powers[1]) ** 0.5  # The kernel leaves its bias in.
        numbers = [ms.Tensor(x, ms.float32) for x in (*powers, rate, *cases.BETAS, corrected)]
        clipped = ops.clip_by_norm(list(grads), cases.CLIP_NORM)  # Beats `clip_by_global_norm`.
        for weight, first, second, grad in zip(weights, *moments, clipped):
            ops.assign(weight, weight * (1 - rate * decay))
            adam(weight, first, second, *numbers, grad)

    return update


def _stock_lars(weights: Tensors) -> Update:
    """`nn.LARS` has no CPU kernel."""
    momentum = nn.Momentum(weights, cases.LARS_RATE, cases.MOMENTUM)

    def norm(x: ms.Tensor) -> ms.Tensor:  # Several times as fast as `ops.norm`.
        return ops.sqrt(ops.matmul(x.reshape(1, -1), x.reshape(-1, 1)))

    def adapted(weight: ms.Tensor, grad: ms.Tensor) -> ms.Tensor:
        of_weight, of_grad = norm(weight), norm(grad)
        bound = of_grad + cases.LARS_DECAY * of_weight + cases.LARS_EPSILON
        return (grad + cases.LARS_DECAY * weight) * (cases.TRUST * of_weight / bound)

    def update(grads: Tensors) -> None:
        momentum(tuple([adapted(w, g) if w.ndim > 1 else g for w, g in zip(weights, grads)]))

    return update


def _stock(model: nn.Cell, case: Case) -> tuple[Update, Tensors]:
    weights = ms.ParameterTuple(model.trainable_params())
    optimizer = (_stock_lars if case.optimizer == "LARS" else _stock_adamw)(weights)
    averaged = (*weights, *_statistics(model))
    shadows = tuple(ms.Parameter(p.copy(), f"ema.{p.name}", False) for p in averaged)

    def update(grads: Tensors) -> None:
        optimizer(grads)
        for shadow, live in zip(shadows, averaged):  # Several times as fast as `ops.lerp`.
            ops.assign_add(shadow, (live - shadow) * cases.EMA_RATE)

    return update, shadows


def _fused(model: nn.Cell, case: Case) -> tuple[Update, Tensors]:
    weights, statistics = model.trainable_params(), _statistics(model)
    buffers = "average" if statistics else "ignore"
    ema = msf.nn.EMA(model, 1 - cases.EMA_RATE, None, 1, warmup=None, buffers=buffers)
    if case.optimizer == "LARS":
        lars = msf.nn.LARS(
            nn.Momentum(weights, cases.LARS_RATE, cases.MOMENTUM, cases.LARS_DECAY),
            cases.LARS_EPSILON,
            cases.TRUST,
            lars_filter=lambda weight: weight.ndim > 1,
        )
        update = msf.nn.FusedOptimizer(lars, ema=ema)
    else:
        adamw = ms.mint.optim.AdamW(weights, **cases.ADAMW)
        update = msf.nn.FusedOptimizer(adamw, clip_norm=cases.CLIP_NORM, ema=ema)
    shadows = {id(p): shadow for p, shadow in zip(model.get_parameters(), ema.ema_params)}
    return update, [shadows[id(p)] for p in (*weights, *statistics)]


def load(case: Case, is_fused: bool, is_blocking: bool) -> Loaded:
    if is_blocking:
        ms.runtime.launch_blocking()
    model = _model(case)
    if is_fused:
        msf.fuse(model)
    batch = {name: ms.Tensor(values) for name, values in case.batch().items()}

    def logits() -> Any:
        out = model(**batch, return_dict=True).logits if case.head else model(batch["images"])
        return out.asnumpy()

    if not case.optimizer:
        return Loaded(logits, lambda: cases.generate(model, batch))

    weights = model.set_train().trainable_params()
    update, shadows = (_fused if is_fused else _stock)(model, case)
    if case.head:
        loss, inputs = lambda: model(**batch, use_cache=False)[0], ()
    else:
        criterion = (msf.nn if is_fused else nn).CrossEntropyLoss()
        loss, inputs = nn.WithLossCell(model, criterion), tuple(batch.values())
    loss_and_grads = ms.value_and_grad(loss, None, weights)

    @ms.jit
    def compiled(images: ms.Tensor, labels: ms.Tensor) -> Any:
        return loss_and_grads(images, labels)

    def step() -> float:
        value, grads = (compiled if case.is_compiled else loss_and_grads)(*inputs)
        update(grads)
        machine.wait()
        return float(value)

    return Loaded(
        logits,
        step,
        lambda: (w.asnumpy() for w in weights),
        lambda: (s.asnumpy() for s in shadows[: len(weights)]),
    )
