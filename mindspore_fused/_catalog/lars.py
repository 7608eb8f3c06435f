"""A LARS step with momentum for many tensors. csrc/core/lars_rule.h has the formulas."""

from __future__ import annotations

import math
from typing import Any, Callable

import numpy as np

from mindspore_fused._catalog._meaning import Array
from mindspore_fused._catalog._op import (
    Op,
    Size,
    list_cases,
    list_shapes,
    passes_over_memory,
)
from mindspore_fused._catalog._sample import (
    SMALL_LIST,
    Sample,
    list_samples,
)
from mindspore_fused._catalog._signature import (
    Each,
    Float,
    Integer,
    Like,
    PerTensor,
    Scalar,
    Signature,
    Updated,
    Workspace,
)

# As in csrc/core/options.h.
NESTEROV, USE_CLIP, SKIP_ZERO_NORM, DECAY_IN_NORM, KEEP_IDLE_VELOCITY = 1, 2, 4, 8, 16
FLAGS = {
    "nesterov": NESTEROV,
    "use_clip": USE_CLIP,
    "skip_zero_norm": SKIP_ZERO_NORM,
    "decay_in_norm": DECAY_IN_NORM,
    "keep_idle_velocity": KEEP_IDLE_VELOCITY,
}


def lars_gradient(
    w: Array,
    grad: Array,
    lr: float,
    *,
    weight_decay: float = 0.0,
    coefficient: float = 0.001,
    epsilon: float = 1e-5,
    adapt: bool = True,
    loss_scale: float = 1.0,
    use_clip: bool = False,
    skip_zero_norm: bool = False,
    decay_in_norm: bool = False,
) -> Array:
    """What LARS hands to the optimizer under it."""
    g = grad / loss_scale
    if not adapt:
        return g
    decayed = g + weight_decay * w
    w_norm, g_norm = (math.sqrt((t**2).sum()) for t in (w, decayed if decay_in_norm else g))
    divisor = g_norm + (0 if decay_in_norm else weight_decay * w_norm) + epsilon
    ratio = coefficient * w_norm / divisor if divisor else 0.0
    if skip_zero_norm and 0 in (w_norm, g_norm):
        ratio = 1.0
    if use_clip and ratio:
        ratio = 1.0 if ratio >= lr else ratio / lr
    return ratio * decayed


def momentum_step(
    w: Array,
    g: Array,
    velocity: Array,
    lr: float,
    momentum: float,
    dampening: float,
    nesterov: bool,
    keep_idle_velocity: bool,
) -> tuple[Array, Array]:
    """The new weight and velocity."""
    if keep_idle_velocity and momentum == 0:
        return w - lr * g, velocity
    velocity = momentum * velocity + (1 - dampening) * g
    return w - lr * (g + momentum * velocity if nesterov else velocity), velocity


def lars(
    w: Array,
    grad: Array,
    velocity: Array,
    lr: float,
    *,
    momentum: float = 0.9,
    dampening: float = 0.0,
    nesterov: bool = False,
    keep_idle_velocity: bool = False,
    **settings: Any,
) -> tuple[Array, Array]:
    """The new weight and velocity."""
    g = lars_gradient(w, grad, lr, **settings)
    return momentum_step(w, g, velocity, lr, momentum, dampening, nesterov, keep_idle_velocity)


def _settings_of(tensor: int, flags: int, **settings: Any) -> dict[str, Any]:
    """A kernel's settings, as the keywords of `lars` for one tensor."""
    own = {name: value[tensor] if np.ndim(value) else value for name, value in settings.items()}
    return own | {name: bool(flags & bit) for name, bit in FLAGS.items()}


def _update(params: Any, grads: Any, velocities: Any, **settings: Any) -> dict[str, Array]:
    lists = zip(params, grads, velocities)
    steps = [lars(*tensors, **_settings_of(i, **settings)) for i, tensors in enumerate(lists)]
    return {"params": [w for w, _ in steps], "velocities": [v for _, v in steps]}


def _scale(params: Any, grads: Any, **settings: Any) -> dict[str, Array]:
    # From rest and without dampening, the new velocity is the scaled gradient.
    at_rest = [0] * len(params)
    return {"scaled": _update(params, grads, at_rest, **settings | {"dampening": 0})["velocities"]}


_SETTINGS = {
    "lr": PerTensor,
    "weight_decay": PerTensor,
    "momentum": Scalar,
    "dampening": Scalar,
    "coefficient": Scalar,
    "epsilon": Scalar,
    "loss_scale": Scalar,
    "flags": Integer(0, *FLAGS.values()),
}
# `adapt` always has a value for each tensor, and so stands for a Count.
LARS_UPDATE = Signature(
    "LarsUpdate",
    {
        "adapt": PerTensor,
        "params": Updated(Each(Float())),
        "grads": Each(Float()),
        "velocities": Updated(Each(Float())),
        **_SETTINGS,
    },
    {"workspace": Workspace},
    _update,
)
LARS_SCALE = Signature(
    "LarsScale",
    {"adapt": PerTensor, "params": Each(Float()), "grads": Each(Float()), **_SETTINGS},
    {"scaled": Each(Like("grads")), "workspace": Workspace},
    _scale,
)

_PLAIN = Sample(
    LARS_SCALE,
    LARS_UPDATE,
    shapes=SMALL_LIST,
    adapt=(1, 1, 0),
    lr=0.5,
    weight_decay=0.25,
    momentum=0.75,
    dampening=0.0,
    coefficient=0.5,
    epsilon=1e-5,
    loss_scale=2.0,
    flags=0,
)
# The first tensor's ratio is below its rate and the second's above. The last weight is zero.
_PER_TENSOR = _PLAIN.but(
    shapes=[(70,), (33,), (5,), (4,)],
    lr=(2.0, 0.125, 1.0),
    weight_decay=(0.5, 0.75, 0.25),
    edits={"params": lambda w: w * (w.size != 4)},
)
SAMPLES = list_samples(
    _PLAIN,
    _PER_TENSOR,
    _PER_TENSOR.but(flags=NESTEROV, dampening=0.5, dtypes={"params": "float32"}),
    _PER_TENSOR.but(flags=USE_CLIP, epsilon=2.0, dtypes={"velocities": "float32"}),
    _PER_TENSOR.but(flags=SKIP_ZERO_NORM),
    _PER_TENSOR.but(flags=DECAY_IN_NORM),
    *[_PER_TENSOR.but(LARS_UPDATE, flags=bit, momentum=0.0) for bit in (0, KEEP_IDLE_VELOCITY)],
)

# A step that is large enough for a check to see.
_RATE, _MOMENTUM, _WEIGHT_DECAY, _COEFFICIENT = 0.5, 0.5, 0.1, 0.25
_STEP: dict[str, Any] = {
    "lr": _RATE,
    "momentum": _MOMENTUM,
    "weight_decay": _WEIGHT_DECAY,
    "coefficient": _COEFFICIENT,
}


def _sample(shape: Size, adapt: bool = True, **options: Any) -> Sample:
    flags = sum(bit for name, bit in FLAGS.items() if options.pop(name, False))
    settings = {"loss_scale": 1.0, **_STEP, **options, "adapt": (adapt,), "flags": flags}
    return _PLAIN.but(LARS_UPDATE, shapes=list_shapes(shape), **settings)


def _lars_update(params: Any, grads: Any, velocities: Any, **options: Any) -> tuple[Any, ...]:
    steps = [lars(w, g, v, **_STEP, **options) for w, g, v in zip(params, grads, velocities)]
    return [w for w, _ in steps], grads, [v for _, v in steps]


def _momentum_alone(ms: Any) -> Callable[..., Any]:
    """Stock's LARS has no CPU kernel."""
    for_each, momentum = ms.ops.HyperMap(), ms.ops.ApplyMomentum()

    def step(weight: Any, grad: Any, velocity: Any) -> Any:
        return momentum(weight, velocity, _RATE, grad, _MOMENTUM)

    def momentum_update(params: Any, grads: Any, velocities: Any) -> Any:
        return for_each(step, params, grads, velocities)

    return momentum_update


def _pytorch(torch: Any) -> Callable[..., Any]:
    def lars_update(params: Any, grads: Any, velocities: Any) -> None:
        weight_norms, grad_norms = (torch.stack(torch._foreach_norm(t)) for t in (params, grads))
        divisors = grad_norms + _WEIGHT_DECAY * weight_norms + 1e-5
        steps = torch._foreach_add(grads, params, alpha=_WEIGHT_DECAY)
        torch._foreach_mul_(steps, (_COEFFICIENT * weight_norms / divisors).tolist())
        torch._foreach_mul_(velocities, _MOMENTUM)
        torch._foreach_add_(velocities, steps)
        torch._foreach_add_(params, velocities, alpha=-_RATE)

    return lars_update


OPS = [
    Op(
        "lars_update",
        _sample,
        _lars_update,
        passes_over_memory(5),
        list_cases(
            {"nesterov": True, "use_clip": True, "skip_zero_norm": True},
            {"decay_in_norm": True, "epsilon": 8.0, "loss_scale": 2.0},
            {"adapt": False},
        ),
        lambda shape: _STEP,
        _momentum_alone,
        _pytorch,
        is_stock_the_same=False,
    )
]
