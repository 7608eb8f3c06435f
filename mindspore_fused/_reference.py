"""What each op means, in float64 NumPy. Kernels are checked against this, and never call it.

A differentiable op returns its outputs and a function from their gradients to its inputs'.
This file imports nothing of the package, so that it can be loaded without MindSpore.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Callable

import numpy as np

Array = Any
Backward = Callable[..., tuple[Array, ...]]

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _sum_to(gradient: Array, operand: Array | None) -> Array | None:
    """Undoes the broadcasting of `operand`."""
    if operand is None:
        return None
    gradient = gradient.sum(tuple(range(gradient.ndim - operand.ndim)))
    return gradient.sum(tuple(i for i, n in enumerate(operand.shape) if n == 1), keepdims=True)


def layer_norm(
    x: Array, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5
) -> tuple[Array, Backward]:
    centered = x - x.mean(-1, keepdims=True)
    std = np.sqrt((centered**2).mean(-1, keepdims=True) + eps)
    z, gain = centered / std, 1 if weight is None else weight

    def backward(dy: Array) -> tuple[Array, ...]:
        g = dy * gain
        dx = (g - g.mean(-1, keepdims=True) - z * (g * z).mean(-1, keepdims=True)) / std
        return dx, _sum_to(dy * z, weight), _sum_to(dy, bias)

    return z * gain + (0 if bias is None else bias), backward


def gelu(x: Array, bias: Array | None = None, approximate: str = "none") -> tuple[Array, Backward]:
    x = x if bias is None else x + bias
    if approximate == "tanh":
        k = math.sqrt(2 / math.pi)
        t = np.tanh(k * (x + 0.044715 * x**3))
        cdf, density = (1 + t) / 2, (1 - t * t) / 2 * k * (1 + 3 * 0.044715 * x * x)
    else:
        cdf, density = _erfc(-x / math.sqrt(2)) / 2, np.exp(-x * x / 2) / math.sqrt(2 * math.pi)

    def backward(dy: Array) -> tuple[Array, ...]:
        dx = dy * (cdf + x * density)
        return dx, _sum_to(dx, bias)

    return x * cdf, backward


def attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None = None,
    bias: Array | None = None,
    causal: bool | str = False,
    scale: float | None = None,
    layout: str = "BHSD",
) -> tuple[Array, Backward]:
    """The gradients are those of query, key, value and bias."""
    order = [layout.index(axis) for axis in "BHSD"]
    back = np.argsort(order)
    q, k, v = (t.transpose(order) for t in (query, key, value))
    (batch, heads, queries, size), (_, key_heads, keys, _) = q.shape, k.shape
    group = heads // key_heads
    k, v = k.repeat(group, 1), v.repeat(group, 1)
    scale = size**-0.5 if scale is None else scale

    scores = q @ k.swapaxes(2, 3) * scale + (0 if bias is None else bias)
    if mask is not None:
        scores = np.where(mask, -np.inf, scores)
    if causal:
        seen = np.tri(queries, keys, keys - queries if causal == "bottom_right" else 0, bool)
        scores = np.where(seen, scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1)

    def per_key_head(gradient: Array) -> Array:
        return gradient.reshape(batch, key_heads, group, keys, size).sum(2).transpose(back)

    def backward(dout: Array) -> tuple[Array, ...]:
        dout = dout.transpose(order)
        dweights = dout @ v.swapaxes(2, 3)
        dscores = weights * (dweights - (weights * dweights).sum(-1, keepdims=True))
        dq = (dscores @ k * scale).transpose(back)
        dk = per_key_head(dscores.swapaxes(2, 3) @ q * scale)
        return dq, dk, per_key_head(weights.swapaxes(2, 3) @ dout), _sum_to(dscores, bias)

    return (weights @ v).transpose(back), backward


def ema(shadow: Array, param: Array, decay: float) -> Array:
    return shadow + (1 - decay) * (param - shadow)


def clip_by_global_norm(x: Sequence[Array], clip_norm: float = 1.0) -> list[Array]:
    norm = math.sqrt(sum((t**2).sum() for t in x))
    return [t * clip_norm / max(norm, clip_norm) for t in x]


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


def lars(
    w: Array,
    grad: Array,
    velocity: Array,
    lr: float,
    *,
    momentum: float = 0.9,
    dampening: float = 0.0,
    nesterov: bool = False,
    **settings: Any,
) -> tuple[Array, Array]:
    """The new weight and velocity."""
    g = lars_gradient(w, grad, lr, **settings)
    velocity = momentum * velocity + (1 - dampening) * g
    return w - lr * (g + momentum * velocity if nesterov else velocity), velocity
