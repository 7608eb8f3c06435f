"""out = softmax(query @ key.T * scale + bias) @ value, over the keys that are not blocked."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Callable, NamedTuple

import numpy as np

from mindspore_fused._catalog._meaning import Array, Backward, sum_to
from mindspore_fused._catalog._op import (
    Case,
    Cases,
    Op,
    Work,
)
from mindspore_fused._catalog._sample import (
    Sample,
    Samples,
)
from mindspore_fused._catalog._signature import (
    Fixed,
    Float,
    Float32,
    Integer,
    Like,
    Maybe,
    Scalar,
    Shape,
    Signature,
    Workspace,
)

LAYOUTS = ("BHSD", "BSHD", "SBHD")
NOT_CAUSAL, TOP_LEFT, BOTTOM_RIGHT = range(3)  # As in csrc/core/options.h.
CAUSAL = {False: NOT_CAUSAL, True: TOP_LEFT, "top_left": TOP_LEFT, "bottom_right": BOTTOM_RIGHT}


def attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None = None,
    bias: Array | None = None,
    causal: bool | str = False,
    scale: float | None = None,
    layout: str = "BHSD",
    compute_dtype: str | None = None,
) -> tuple[Array, Backward]:
    """The gradients are those of query, key, value and bias. It rounds nothing."""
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
        return dq, dk, per_key_head(weights.swapaxes(2, 3) @ dout), sum_to(dscores, bias)

    return (weights @ v).transpose(back), backward


def _forward(layout: str, causal: int, **inputs: Any) -> tuple[Array, Backward]:
    corner = {number: name for name, number in CAUSAL.items()}[causal]
    return attention(**inputs, causal=corner, layout=layout)  # type: ignore[arg-type]


def _gradients(
    layout: str, out: Array, stats: Array, dout: Array, **inputs: Any
) -> dict[str, Array]:
    return dict(zip(("dquery", "dkey", "dvalue", "dbias"), _forward(layout, **inputs)[1](dout)))


class Kernels(NamedTuple):
    forward: Signature
    grad: Signature
    bias_grad: Signature


def _kernels(layout: str, is_narrow: bool) -> Kernels:
    def first_axes(heads: str, sequence: str) -> str:
        return " ".join({"B": "batch", "H": heads, "S": sequence}[axis] for axis in layout[:3])

    of_query, of_key = first_axes("heads", "queries"), first_axes("key_heads", "keys")
    qkv = {"query": Float(f"{of_query} size"), "key": Float(f"{of_key} size"), "value": Like("key")}
    results = {"out": Like("query"), "stats": Float32(f"{of_query} 2")}
    saved = {**qkv, **results, "dout": Like("query")}
    # Both broadcast to (batch, heads, queries, keys).
    mask, bias = Maybe(Fixed("bool", "*mask_shape")), Float("*bias_shape")
    options = {"scale": Maybe(Scalar), "causal": Integer(NOT_CAUSAL, TOP_LEFT, BOTTOM_RIGHT)}
    kernels = Kernels(
        Signature(
            f"Attention{layout}",
            {**qkv, "mask": mask, "bias": Maybe(bias), **options},
            results,
            lambda **inputs: {"out": _forward(layout, **inputs)[0]},
            is_specialised_by_width=True,
        ),
        Signature(
            f"AttentionGrad{layout}",
            {**saved, "mask": mask, "bias": Maybe(bias), **options},
            {
                "dquery": Like("query"),
                "dkey": Like("key"),
                "dvalue": Like("key"),
                "workspace": Workspace,
            },
            partial(_gradients, layout),
        ),
        Signature(
            f"AttentionBiasGrad{layout}",
            {**saved, "bias": bias, "mask": mask, **options},
            {"dbias": Like("bias")},
            partial(_gradients, layout),
        ),
    )
    narrow = [replace(k, name=f"Narrow{k.name}", rounds_to="bfloat16") for k in kernels]
    return Kernels(*narrow) if is_narrow else kernels


KERNELS = {layout: _kernels(layout, False) for layout in LAYOUTS}
NARROW_KERNELS = {layout: _kernels(layout, True) for layout in LAYOUTS}  # With bfloat16 products.


def _call(
    layout: str,
    size: int,
    lengths: tuple[int, int],
    causal: int,
    *,
    is_masked: bool = False,
    bias: Shape | None = None,
    scale: float | None = None,
    batch: int = 1,
    is_narrow: bool = False,
) -> Sample:
    """Two query heads share one key head."""
    forward, grad, bias_grad = (NARROW_KERNELS if is_narrow else KERNELS)[layout]
    given: dict[str, Any] = {"batch": batch, "heads": 2, "key_heads": 1, "size": size}
    given |= {"queries": lengths[0], "keys": lengths[1], "scale": scale, "causal": causal}
    given |= {"mask_shape": lengths} if is_masked else {"mask": None}
    if bias is None:
        return Sample(forward, grad, **given, bias=None)
    return Sample(forward, grad, bias_grad, **given, bias_shape=bias)


_TWO_TILES, _SHORT = (70, 90), (9, 12)
_ALIGNED = (70, 80)  # Each row of a bias or a mask begins at a multiple of 16 bytes.
SAMPLES = Samples(
    variants=[
        sample
        for layout in LAYOUTS
        for sample in (
            _call(layout, 64, _TWO_TILES, BOTTOM_RIGHT, is_masked=True),
            _call(layout, 64, _SHORT, TOP_LEFT, scale=0.25),
            _call(layout, 64, _SHORT, NOT_CAUSAL, batch=2),
            _call(layout, 64, _ALIGNED, BOTTOM_RIGHT, is_masked=True, bias=_ALIGNED),
            _call(layout, 64, _SHORT, TOP_LEFT, bias=(2, 1, 12), scale=-0.25),
            _call(layout, 64, _SHORT, NOT_CAUSAL, bias=(9, 12)).but(dtypes={"bias": "float32"}),
            _call(layout, 64, _SHORT, TOP_LEFT, scale=0.25, is_narrow=True),
            _call(layout, 24, _SHORT, BOTTOM_RIGHT, is_masked=True, bias=_SHORT, is_narrow=True),
            _call(layout, 7, _SHORT, NOT_CAUSAL, bias=(2, 1, 12), scale=0.5, is_narrow=True),
        )
    ],
    edges=[
        _call("BHSD", 64, (130, 200), NOT_CAUSAL),
        _call("BSHD", 128, (200, 130), BOTTOM_RIGHT, is_masked=True, batch=2),
        _call("SBHD", 64, (65, 65), TOP_LEFT, batch=2),
        _call("BHSD", 64, (1, 2), BOTTOM_RIGHT, is_masked=True),
        _call("BHSD", 64, (3, 0), BOTTOM_RIGHT, is_masked=True),
        _call("BHSD", 5, _TWO_TILES, BOTTOM_RIGHT, is_masked=True, bias=_TWO_TILES),
        _call("BSHD", 24, _TWO_TILES, BOTTOM_RIGHT, is_masked=True, bias=(2, 1, 90)),
        _call("SBHD", 64, _TWO_TILES, NOT_CAUSAL, is_masked=True, bias=(70, 1), batch=2),
        _call("BHSD", 100, (33, 40), TOP_LEFT, is_masked=True, bias=(2, 2, 33, 40), batch=2),
        _call("BHSD", 104, (33, 40), BOTTOM_RIGHT, is_masked=True, bias=(40,)),
        _call("BHSD", 128, (33, 64), NOT_CAUSAL, is_masked=True, bias=(33, 64)),
        _call("BHSD", 32, (9, 68), NOT_CAUSAL, is_masked=True, bias=(2, 1, 68)),
        _call("BSHD", 33, (71, 101), BOTTOM_RIGHT, is_masked=True, bias=(101,), is_narrow=True),
        _call("BHSD", 1, (1, 3), NOT_CAUSAL, is_narrow=True),
    ],
    large=[
        _call("BHSD", 64, (1024, 1024), TOP_LEFT, batch=2),
        _call("BSHD", 128, (700, 1100), NOT_CAUSAL, is_masked=True, batch=2),
        _call("BHSD", 32, (200, 300), BOTTOM_RIGHT, is_masked=True, bias=(300,)),
        _call("BSHD", 16, (100, 90), TOP_LEFT, is_masked=True, bias=(100, 90), batch=9),
        _call("BHSD", 32, (300, 500), BOTTOM_RIGHT, is_narrow=True),
    ],
    # The last head falls to the last of 24 cube cores. Equal weights lose nothing in 16 bits.
    huge=[
        _call("BHSD", 128, (1, 2**12), NOT_CAUSAL, batch=24 * 171).but(
            KERNELS["BHSD"].forward, heads=1, edits={"query": np.zeros_like}
        )
    ],
)


def _sample(
    shape: Shape,
    causal: Any = False,
    scale: float | None = None,
    layout: str = "BHSD",
    compute_dtype: str | None = None,
) -> Sample:
    batch, heads, length, size = (shape[layout.index(axis)] for axis in "BHSD")
    given: dict[str, Any] = {"scale": scale, "batch": batch, "is_narrow": compute_dtype is not None}
    sample = _call(layout, size, (length, length), CAUSAL[causal], **given)
    return sample.but(heads=heads, key_heads=heads)


def _work(
    shapes: Sequence[Shape],
    item_size: int,
    with_backward: bool,
    causal: bool = False,
    layout: str = "BHSD",
    **_: Any,
) -> Work:
    """Two products forward and five backward, of which a causal mask spares half."""
    (query,) = shapes
    products = (7 if with_backward else 2) / (2 if causal else 1)
    return 2 * products * math.prod(query) * query[layout.index("S")] / 1e9, "GFLOP"


def _stock(ms: Any, causal: bool = False) -> Callable[..., Any]:
    times, times_transposed = ms.ops.BatchMatMul(), ms.ops.BatchMatMul(transpose_b=True)
    softmax, triu, full = ms.ops.softmax, ms.ops.triu, ms.ops.full

    def attention(q: Any, k: Any, v: Any) -> Any:
        scores = times_transposed(q * q.shape[-1] ** -0.5, k)
        if causal:
            scores = scores + triu(full(scores.shape[-2:], -1e4, dtype=q.dtype), 1)
        return times(softmax(scores, -1), v)

    return attention


def _pytorch(torch: Any, causal: bool = False) -> Callable[..., Any]:
    return partial(torch.nn.functional.scaled_dot_product_attention, is_causal=causal)


_CASES = Cases(
    ranks=(4,),
    standard=[Case((2, 12, 448, 64)), Case((1, 64, 512, 64))],
    quick=[Case((1, 8, 256, 64))],
    on_gpu=[
        Case((4, 16, 4096, size), options)
        for size in (64, 128)
        for options in ({}, {"causal": True})
    ],
    checks=[
        Case((2, 2, 150, 64)),
        Case((1, 150, 2, 128), {"layout": "BSHD", "causal": True, "scale": 0.125}),
        Case((70, 2, 2, 24), {"layout": "SBHD"}),
        Case((1, 2, 70, 24), {"compute_dtype": "bfloat16"}),
    ],
)
OPS = [Op("attention", _sample, attention, _work, _CASES, stock=_stock, pytorch=_pytorch)]
