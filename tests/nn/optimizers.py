"""Each optimizer that FusedOptimizer covers: how to build it, and its step in float64.

The formulas are those of the papers and of MindSpore's manual, and share nothing with the kernels.
"""

from dataclasses import dataclass
from functools import partial
from typing import Callable

import mindspore as ms
import numpy as np
from mindspore import mint, nn
from mindspore.experimental import optim

import mindspore_fused as msf
from tests import reference
from tests.numeric import tensor

SHAPES = {"weight": (5, 7), "table": (70,), "bias": (3,)}
# The first two tensors are one group, and the third another.
RATES, DECAYS = (0.02, 0.02, 0.05), (0.125, 0.125, 0.25)
BETA1, BETA2, EPSILON, MOMENTUM, DAMPENING = 0.875, 1 - 2**-7, 2**-6, 0.75, 0.25


def model(seed=0):
    cell, rng = nn.Cell(), np.random.default_rng(seed)
    for name, shape in SHAPES.items():
        setattr(cell, name, ms.Parameter(tensor(rng.normal(size=shape)), name))
    return cell


def groups(weights):
    return [
        {"params": list(weights[:2]), "weight_decay": DECAYS[0]},
        {"params": list(weights[2:]), "weight_decay": DECAYS[2], "lr": RATES[2]},
    ]


def adam(w, g, state, t, lr, decay, *, variant):
    if variant in ("coupled", "nn"):
        g, decay = g + decay * w, 0
    m = state["m"] = BETA1 * state.get("m", 0) + (1 - BETA1) * g
    v = state["v"] = BETA2 * state.get("v", 0) + (1 - BETA2) * g**2
    if variant == "uncorrected":
        step = m / (np.sqrt(v) + EPSILON)
    elif variant == "nn":
        step = np.sqrt(1 - BETA2**t) / (1 - BETA1**t) * m / (np.sqrt(v) + EPSILON)
    else:
        step = m / (1 - BETA1**t) / (np.sqrt(v / (1 - BETA2**t)) + EPSILON)
    step = step + decay * w
    return w - lr * step * (np.linalg.norm(w) / np.linalg.norm(step) if variant == "lamb" else 1)


def sgd(w, g, state, t, lr, decay, *, dampening=0, nesterov=False):
    g = g + decay * w
    v = state["v"] = g if t == 1 else MOMENTUM * state["v"] + (1 - dampening) * g
    return w - lr * (g + MOMENTUM * v if nesterov else v)


def lars(w, g, state, t, lr, decay):
    adapts = w.shape != SHAPES["bias"]
    scaled = reference.lars_gradient(w, g, lr, weight_decay=decay, coefficient=0.5, adapt=adapts)
    return sgd(w, scaled, state, t, lr, 0)


@dataclass(frozen=True)
class Case:
    build: Callable  # From the groups.
    step: Callable
    kernel: str
    loss_scale: float = 1.0


def _like_pytorch(cls, variant):
    build = partial(cls, lr=RATES[0], betas=(BETA1, BETA2), eps=EPSILON)
    return Case(build, partial(adam, variant=variant), "AdamStep")


def _of_nn(cls, variant, kernel="AdamStep", **scale):
    build = partial(cls, learning_rate=RATES[0], beta1=BETA1, beta2=BETA2, eps=EPSILON, **scale)
    return Case(build, partial(adam, variant=variant), kernel, **scale)


def _momentum(cls, **options):
    return partial(cls, learning_rate=RATES[0], momentum=MOMENTUM, loss_scale=8.0, **options)


CASES = {
    "mint.AdamW": _like_pytorch(mint.optim.AdamW, "decoupled"),
    "mint.Adam": _like_pytorch(mint.optim.Adam, "coupled"),
    "experimental.AdamW": _like_pytorch(optim.AdamW, "decoupled"),
    "AdamWeightDecay": _of_nn(nn.AdamWeightDecay, "uncorrected"),
    "Adam": _of_nn(nn.Adam, "nn", loss_scale=8.0),
    "Lamb": _of_nn(nn.Lamb, "lamb", "LambStep"),
    "Momentum": Case(_momentum(nn.Momentum), sgd, "MomentumStep", 8.0),
    "SGD": Case(
        _momentum(nn.SGD, dampening=DAMPENING),
        partial(sgd, dampening=DAMPENING),
        "MomentumStep",
        8.0,
    ),
    "Nesterov": Case(
        _momentum(nn.SGD, nesterov=True), partial(sgd, nesterov=True), "MomentumStep", 8.0
    ),
    "LARS": Case(
        lambda given: msf.nn.LARS(_momentum(nn.Momentum)(given), coefficient=0.5),
        lars,
        "LarsStep",
        8.0,
    ),
}


def built(name, cell):
    return CASES[name].build(groups(cell.trainable_params()))


def gradients(steps, seed=1):
    """Their norms lie on both sides of 10, and float32 holds their values."""
    rng = np.random.default_rng(seed)
    return [
        [np.float64(np.float32(rng.normal(0.2, 1, s) * size)) for s in SHAPES.values()]
        for size in rng.uniform(0.3, 2, steps)
    ]


def scaled(name, grads):
    return tuple(tensor(g * CASES[name].loss_scale) for g in grads)


class Float64:
    """Clips to 10, steps, and averages as `ema_of` does."""

    def __init__(self, name, weights, clips=True):
        self.rule, self.clips, self.t = CASES[name].step, clips, 0
        self.weights, self.shadows, self.states = weights, weights, [{} for _ in weights]

    def step(self, grads, rates=RATES, decays=DECAYS):
        self.norm = np.sqrt(sum((g**2).sum() for g in grads))
        if not np.isfinite(self.norm):
            return
        self.t += 1
        factor = min(1, 10 / self.norm) if self.clips else 1
        each = zip(self.weights, grads, self.states, rates, decays)
        self.weights = [self.rule(w, g * factor, s, self.t, lr, wd) for w, g, s, lr, wd in each]
        if self.t % 2 == 0:
            decay = 0 if self.t <= 4 else min(0.9, (self.t - 3) / (self.t + 6))
            self.shadows = [decay * s + (1 - decay) * w for s, w in zip(self.shadows, self.weights)]


def ema_of(cell, **options):
    return msf.nn.EMA(cell, 0.9, 3, 2, warmup="tensorflow", **options)


def in_full(name, cell, **ema_options):
    ema = ema_of(cell, **ema_options)
    return msf.nn.FusedOptimizer(built(name, cell), clip_norm=10.0, ema=ema, skip_nonfinite=True)


def step_of(optimizer):
    def step(*grads):
        return optimizer(grads)

    return step


def bits(cell):
    return {p.name: p.asnumpy().tobytes() for p in cell.get_parameters()}
