"""The steps that only `nn.FusedOptimizer` calls. csrc/core/step_rule.h has the formulas."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, Callable, NamedTuple

import numpy as np

from mindspore_fused._catalog._meaning import Array
from mindspore_fused._catalog._op import Size
from mindspore_fused._catalog._sample import SMALL_LIST, Sample, Samples, list_samples
from mindspore_fused._catalog._signature import (
    Argument,
    Count,
    Each,
    Float,
    Integer,
    PerTensor,
    Scalar,
    Shape,
    Signature,
    Updated,
    Workspace,
)
from mindspore_fused._catalog.lars import (
    FLAGS,
    KEEP_IDLE_VELOCITY,
    NESTEROV,
    lars_gradient,
    momentum_step,
)


def _adam(
    w: Array, g: Array, m: Array, v: Array, *, has_trust: bool = False, **s: Any
) -> tuple[Array, ...]:
    g = g + s["weight_decay"] * w
    m, v = m + s["rate1"] * (g - m), v + s["rate2"] * (g * g - v)
    of_m, of_v = (1 - (1 - s[rate]) ** s["step"] if s["step"] else 1 for rate in ("rate1", "rate2"))
    direction = s["gain"] * m / of_m / (np.sqrt(v / of_v) + s["epsilon"]) + s["decoupled_decay"] * w
    w_norm, step_norm = np.sqrt((w**2).sum()), np.sqrt((direction**2).sum())
    ratio = w_norm / step_norm if has_trust and w_norm and step_norm else 1
    return w - s["lr"] * ratio * direction, m, v


def _momentum(w: Array, g: Array, velocity: Array, **s: Any) -> tuple[Array, ...]:
    if s.get("adapt"):
        trust = {name: s[name] for name in ("weight_decay", "coefficient", "epsilon")}
        options = ("use_clip", "skip_zero_norm", "decay_in_norm")
        flags = {name: bool(s["flags"] & FLAGS[name]) for name in options}
        g = lars_gradient(w, g, s["lr"], **trust, **flags)
    else:
        g = g + s["weight_decay"] * w
    nesterov, keep_idle = (bool(s["flags"] & bit) for bit in (NESTEROV, KEEP_IDLE_VELOCITY))
    return momentum_step(
        w, g, velocity, s["lr"], s["momentum"], s["dampening"], nesterov, keep_idle
    )


def _step(
    rule: Callable[..., tuple[Array, ...]], state: tuple[str, ...], /, **given: Any
) -> dict[str, Array]:
    lists = {name: given.pop(name) for name in ("params", *state, "shadows") if name in given}
    if not given["is_taken"]:
        return lists
    steps = []
    for i, grad in enumerate(given.pop("grads")):
        own = {name: value[i] if np.ndim(value) else value for name, value in given.items()}
        before = [lists[name][i] for name in state]
        steps.append(rule(lists["params"][i], grad * own["grad_scale"], *before, **own))
    after = dict(zip(("params", *state), zip(*steps)))
    if "shadows" in lists:
        pairs = zip(lists["shadows"], after["params"])
        after["shadows"] = tuple(old + given["ema_rate"] * (w - old) for old, w in pairs)
    return after


class Step(NamedTuple):
    """One optimizer's two entry points."""

    plain: Signature
    with_ema: Signature


def _declared(
    name: str, rule: Callable[..., Any], state: tuple[str, ...], settings: Mapping[str, Argument]
) -> Step:
    updated = Updated(Each(Float()))
    lists = {"count": Count, "params": updated, "grads": Each(Float())}
    lists |= dict.fromkeys(state, updated)
    ema = {"shadows": updated, "ema_rate": Scalar}
    shared = {"grad_scale": Scalar, "is_taken": Scalar, "lr": PerTensor, "weight_decay": PerTensor}
    outputs, meaning = {"workspace": Workspace}, partial(_step, rule, state)
    return Step(
        Signature(name, {**lists, **shared, **settings}, outputs, meaning),
        Signature(f"{name}Ema", {**lists, **ema, **shared, **settings}, outputs, meaning),
    )


_MOMENTS, _VELOCITIES = ("moments1", "moments2"), ("velocities",)
_ADAM = dict.fromkeys(("decoupled_decay", "rate1", "rate2", "epsilon"), PerTensor)
_ADAM |= {"step": Scalar, "gain": Scalar}
_MOMENTUM = {"momentum": Scalar, "dampening": Scalar, "flags": Integer(0, *FLAGS.values())}
_TRUST = {"adapt": PerTensor, "coefficient": Scalar, "epsilon": PerTensor}

ADAM = _declared("AdamStep", _adam, _MOMENTS, _ADAM)
LAMB = _declared("LambStep", partial(_adam, has_trust=True), _MOMENTS, _ADAM)
MOMENTUM = _declared("MomentumStep", _momentum, _VELOCITIES, _MOMENTUM)
LARS = _declared("LarsStep", _momentum, _VELOCITIES, _MOMENTUM | _TRUST)

_PLAIN = Sample(
    LAMB.with_ema,
    LARS.plain,
    shapes=SMALL_LIST,
    edits={"moments2": np.abs},
    ema_rate=0.25,
    grad_scale=0.5,
    is_taken=1.0,
    lr=0.5,
    weight_decay=0.25,
    decoupled_decay=0.125,
    rate1=0.25,
    rate2=0.125,
    step=0.0,
    gain=1.5,
    epsilon=0.25,
    momentum=0.75,
    dampening=0.0,
    flags=0,
    adapt=(1, 1, 0),
    coefficient=0.5,
)
# For LARS the first tensor's ratio is below its rate and the second's above. The last weight is 0.
_PER_TENSOR = _PLAIN.but(
    *LAMB,
    *ADAM,
    shapes=[(70,), (33,), (5,), (4,)],
    edits={**_PLAIN.edits, "params": lambda w: w * (w.size != 4)},
    lr=(2.0, 0.125, 1.0),
    weight_decay=(0.5, 0.75, 0.0),
    decoupled_decay=(0.0, 0.25),
    rate1=(0.5, 1.0),
    rate2=(0.25, 0.5),
    step=5.0,
    epsilon=(0.5, 0.125),
)
_STATE_IN_FLOAT32 = dict.fromkeys(("params", *_MOMENTS, *_VELOCITIES, "shadows"), "float32")
_LISTS = list_samples(
    _PLAIN,
    _PER_TENSOR,
    _PER_TENSOR.but(
        ADAM.with_ema, *MOMENTUM, dtypes=_STATE_IN_FLOAT32, dampening=0.5, ema_rate=1.0
    ),
    _PER_TENSOR.but(LAMB.with_ema, LARS.with_ema, is_taken=0.0),
    _PER_TENSOR.but(ADAM.with_ema, MOMENTUM.with_ema, ema_rate=0.0, flags=NESTEROV),
    _PER_TENSOR.but(MOMENTUM.with_ema, LARS.plain, flags=0, momentum=0.0),
    _PER_TENSOR.but(MOMENTUM.with_ema, LARS.plain, flags=KEEP_IDLE_VELOCITY, momentum=0.0),
    *[_PER_TENSOR.but(*LARS, flags=bit) for bit in (0, *FLAGS.values())],
)
SAMPLES = Samples(_LISTS.variants, _LISTS.edges, _LISTS.large, [_LISTS.huge[0].but(ADAM.with_ema)])
OPS = ()

# What bench/ times: AdamW at its defaults, alone or between clipping to 1 and an EMA.
EMA_RATE = 0.01
TIMED: list[tuple[Size, bool]] = [("resnet50", False), ("resnet50", True), ((700, 1500), True)]


def timed_name(size: Size, is_whole: bool) -> str:
    tensors = size if isinstance(size, str) else "x".join(map(str, size))
    return f"{'clipping, AdamW and EMA' if is_whole else 'AdamW'} {tensors}"


def adamw(kernel: Signature, shapes: list[Shape]) -> Sample:
    """As FusedOptimizer gives them, late in a run."""
    each = {"decoupled_decay": (0.01,), "rate1": (0.1,), "rate2": (0.001,), "epsilon": (1e-8,)}
    shared = {"lr": 0.001, "weight_decay": 0.0, "ema_rate": EMA_RATE}
    return _PLAIN.but(kernel, shapes=shapes, step=1000.0, gain=1.0, **each, **shared)


def pytorch_step(torch: Any, params: Any, grads: Any, shadows: Any = None) -> Callable[[], None]:
    """With shadows, it also clips and averages."""
    adamw = torch.optim.AdamW(params, fused=True)
    for param, grad in zip(params, grads):
        param.grad = grad

    def step() -> None:
        if shadows:
            torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        adamw.step()
        if shadows:
            torch._foreach_lerp_(shadows, params, EMA_RATE)

    return step
