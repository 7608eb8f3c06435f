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
    Index,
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


def is_decoding(queries: int, keys: int) -> bool:
    """As in csrc/core/attention.h."""
    return 0 < queries <= 8 and keys >= 16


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
    key_lengths: Any = None,
    window: int | None = None,
) -> tuple[Array, Backward]:
    """The gradients are those of query, key, value and bias. It rounds nothing."""
    order = [layout.index(axis) for axis in "BHSD"]
    back = np.argsort(order)
    q, k, v = (t.transpose(order) for t in (query, key, value))
    (batch, heads, queries, size), (_, key_heads, keys, _) = q.shape, k.shape
    group = heads // key_heads
    lengths = np.reshape(keys if key_lengths is None else key_lengths, (-1, 1, 1, 1))
    is_past = np.arange(keys) >= lengths
    k, v = (np.where(is_past.swapaxes(2, 3), 0, t).repeat(group, 1) for t in (k, v))
    scale = size**-0.5 if scale is None else scale

    scores = q @ k.swapaxes(2, 3) * scale + (0 if bias is None else bias)
    blocked = is_past if mask is None else np.logical_or(is_past, mask)
    if causal:
        own_key = np.arange(queries)[:, None] + (lengths - queries) * (causal == "bottom_right")
        age = own_key - np.arange(keys)
        blocked = blocked | (age < 0) | (age >= (math.inf if window is None else window))
    scores = np.where(blocked, -np.inf, scores)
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


def _forward(layout: str | Array, causal: int, **inputs: Any) -> tuple[Array, Backward]:
    corner = {number: name for name, number in CAUSAL.items()}[causal]
    order = layout if isinstance(layout, str) else LAYOUTS[len(layout) - 1]
    return attention(**inputs, causal=corner, layout=order)  # type: ignore[arg-type]


def _results(**inputs: Any) -> dict[str, Array]:
    return {"out": _forward(**inputs)[0]}


def _gradients(out: Array, stats: Array, dout: Array, **inputs: Any) -> dict[str, Array]:
    return dict(zip(("dquery", "dkey", "dvalue", "dbias"), _forward(**inputs)[1](dout)))


class Kernels(NamedTuple):
    forward: Signature
    grad: Signature
    bias_grad: Signature


def _first_axes(layout: str, batch: Any, heads: Any, sequence: Any) -> tuple[Any, ...]:
    return tuple({"B": batch, "H": heads, "S": sequence}[axis] for axis in layout[:3])


def _kernels(name: str, of_query: str, of_key: str, more: dict[str, Any], **fixed: str) -> Kernels:
    """`name` has a place for each one's own part. They take `more` after all other inputs."""
    qkv = {"query": Float(f"{of_query} size"), "key": Float(f"{of_key} size"), "value": Like("key")}
    results = {"out": Like("query"), "stats": Float32(f"{of_query} 2")}
    saved = {**qkv, **results, "dout": Like("query")}
    # Both broadcast to (batch, heads, queries, keys).
    mask, bias = Maybe(Fixed("bool", "*mask_shape")), Float("*bias_shape")
    causal = Integer(NOT_CAUSAL, TOP_LEFT, BOTTOM_RIGHT)
    options = {"scale": Maybe(Scalar), "causal": causal, **more}
    return Kernels(
        Signature(
            name.format(""),
            {**qkv, "mask": mask, "bias": Maybe(bias), **options},
            {**results, "workspace": Workspace} if more else results,
            partial(_results, **fixed),
            is_specialised_by_width=True,
        ),
        Signature(
            name.format("Grad"),
            {**saved, "mask": mask, "bias": Maybe(bias), **options},
            {
                "dquery": Like("query"),
                "dkey": Like("key"),
                "dvalue": Like("key"),
                "workspace": Workspace,
            },
            partial(_gradients, **fixed),
        ),
        Signature(
            name.format("BiasGrad"),
            {**saved, "bias": bias, "mask": mask, **options},
            {"dbias": Like("bias")},
            partial(_gradients, **fixed),
        ),
    )


def _released(layout: str) -> Kernels:
    of_query = " ".join(_first_axes(layout, "batch", "heads", "queries"))
    of_key = " ".join(_first_axes(layout, "batch", "key_heads", "keys"))
    return _kernels("Attention{}" + layout, of_query, of_key, {}, layout=layout)


def _in_any_layout(name: str) -> Kernels:
    more = {
        "key_lengths": Maybe(Index("batch", below="keys")),
        "window": Maybe(Integer()),
        # Its length counts through LAYOUTS from 1, because a GPU's host can read no value.
        "layout": Fixed("int8", "layout_number"),
    }
    return _kernels(name, "*of_query", "*of_key", more)


KERNELS = {layout: _released(layout) for layout in LAYOUTS}
RANGED_KERNELS = _in_any_layout("RangedAttention{}")
NARROW_KERNELS = Kernels(  # With bfloat16 products.
    *[replace(kernel, rounds_to="bfloat16") for kernel in _in_any_layout("NarrowAttention{}")]
)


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
    heads: tuple[int, int] = (2, 1),
    is_narrow: bool = False,
    key_lengths: Shape | None = None,
    window: int | None = None,
) -> Sample:
    """`lengths` and `heads` are the query's and then the key's."""
    batch = len(key_lengths) if key_lengths else batch
    given: dict[str, Any] = {"batch": batch, "heads": heads[0], "key_heads": heads[1], "size": size}
    given |= {"queries": lengths[0], "keys": lengths[1], "scale": scale, "causal": causal}
    given |= {"mask_shape": lengths} if is_masked else {"mask": None}
    forward, grad, bias_grad = KERNELS[layout]
    if is_narrow or key_lengths or window:
        forward, grad, bias_grad = NARROW_KERNELS if is_narrow else RANGED_KERNELS
        given |= {"key_lengths": key_lengths, "window": window}
        given["edits"] = {"key_lengths": lambda drawn: np.array(key_lengths, drawn.dtype)}
        given["of_query"], given["of_key"] = map(
            partial(_first_axes, layout, batch), heads, lengths
        )
        given["layout_number"] = LAYOUTS.index(layout) + 1
    if bias is None:
        return Sample(forward, grad, **given, bias=None)
    return Sample(forward, grad, bias_grad, **given, bias_shape=bias)


def _ranged_variants(**narrow: Any) -> list[Sample]:
    call: Callable[..., Sample] = partial(_call, **narrow)
    return [
        call("BHSD", 64, _SHORT, TOP_LEFT, key_lengths=(12, 5), scale=0.25),
        call("BSHD", 64, _SHORT, BOTTOM_RIGHT, window=3, is_masked=True, bias=_SHORT),
        call("SBHD", 64, _SHORT, NOT_CAUSAL, key_lengths=(7, 0), bias=(2, 1, 12), scale=0.5).but(
            dtypes={"key_lengths": "int64"}
        ),
    ]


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
            _call(layout, 64, (2, 19), BOTTOM_RIGHT, is_masked=True, bias=(19,)),
        )
    ]
    + [
        *_ranged_variants(),
        *_ranged_variants(is_narrow=True),
        _call("BHSD", 64, (9, 150), BOTTOM_RIGHT, key_lengths=(140,), window=20),
        _call("BSHD", 64, (2, 530), BOTTOM_RIGHT, key_lengths=(520,), window=30, bias=(530,)),
        _call("BHSD", 7, (1, 21), NOT_CAUSAL, is_narrow=True),
    ],
    edges=[
        _call("BHSD", 128, (1, 16), NOT_CAUSAL, is_masked=True, bias=(1, 1)),
        _call("SBHD", 5, (8, 513), TOP_LEFT, is_masked=True, bias=(8, 513), key_lengths=(0, 513)),
        _call("BSHD", 24, (3, 600), BOTTOM_RIGHT, heads=(6, 2), window=2**62),
        _call("BHSD", 32, (140, 140), TOP_LEFT, bias=(140, 140), key_lengths=(97,), window=1),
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
        _call("BSHD", 64, (2, 1600), BOTTOM_RIGHT, heads=(4, 2), key_lengths=(1600, 700)),
        _call("BHSD", 16, (300, 500), BOTTOM_RIGHT, key_lengths=(450,), window=150),
    ],
    # The last head falls to the last of 24 cube cores. Equal weights lose nothing in 16 bits.
    huge=[
        _call("BHSD", 128, (queries, 2**12), causal, batch=24 * 171, heads=(1, 1)).but(
            KERNELS["BHSD"].forward, edits={"query": np.zeros_like}
        )
        for queries, causal in ((1, NOT_CAUSAL), (9, TOP_LEFT))
    ],
)


def _sample(
    shape: Shape,
    causal: Any = False,
    scale: float | None = None,
    layout: str = "BHSD",
    compute_dtype: str | None = None,
    key_heads: int | None = None,
    **given: Any,
) -> Sample:
    """`shape` is that of all three tensors, or (batch, heads, queries, keys, head size)."""
    if len(shape) == 4:
        shape = tuple(shape[layout.index(axis)] for axis in "BHSSD")
    batch, heads, queries, keys, size = shape
    given |= {"scale": scale, "batch": batch, "is_narrow": compute_dtype is not None}
    given["heads"] = heads, key_heads or heads
    return _call(layout, size, (queries, keys), CAUSAL[causal], **given)


def _work(
    shapes: Sequence[Shape],
    item_size: int,
    with_backward: bool,
    size: Shape,
    causal: bool | str = False,
    layout: str = "BHSD",
    key_heads: int | None = None,
    **_: Any,
) -> Work:
    """Two products forward and five backward, of which a causal mask spares a triangle.

    Decoding is bound by reading keys and values, and backward by that and writing their gradients.
    """
    (query,) = shapes
    heads, queries = (query[layout.index(axis)] for axis in "HS")
    keys = size[3] if len(size) == 5 else queries
    if is_decoding(queries, keys):
        key_bytes = math.prod(query) / (heads * queries) * (key_heads or heads) * keys * item_size
        return (6 if with_backward else 2) * key_bytes / 1e9, "GB"
    spared = min(queries, keys) / max(queries, keys) / 2 if causal else 0
    products = (7 if with_backward else 2) * (1 - spared)
    return 2 * products * math.prod(query) * keys / 1e9, "GFLOP"


def _stock(ms: Any, causal: bool | str = False) -> Callable[..., Any]:
    times, times_transposed = ms.ops.BatchMatMul(), ms.ops.BatchMatMul(transpose_b=True)
    softmax, triu, full, tile = ms.ops.softmax, ms.ops.triu, ms.ops.full, ms.ops.tile

    def attention(q: Any, k: Any, v: Any) -> Any:
        batch, heads, queries, size = q.shape
        _, key_heads, keys, _ = k.shape
        group = heads // key_heads
        # The heads of a group become more queries, so that no key is copied.
        rows = q if group == 1 else q.reshape(batch, key_heads, group * queries, size)
        scores = times_transposed(rows * size**-0.5, k)
        cached = keys - queries if causal == "bottom_right" else 0
        if causal and cached + 1 < keys:
            blocked = triu(full((queries, keys), -1e4, dtype=q.dtype), cached + 1)
            scores = scores + (blocked if group == 1 else tile(blocked, (group, 1)))
        out = times(softmax(scores, -1), v)
        return out if group == 1 else out.reshape(q.shape)

    return attention


def _pytorch(torch: Any, causal: bool | str = False) -> Callable[..., Any]:
    def attention(q: Any, k: Any, v: Any, **given: Any) -> Any:
        queries, keys = q.shape[2], k.shape[2]
        if causal == "bottom_right" and queries > 1:  # Its own flag means the top left.
            given["attn_mask"] = q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
        given |= {"is_causal": CAUSAL[causal] == TOP_LEFT, "enable_gqa": q.shape[1] != k.shape[1]}
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, **given)

    return attention


_CASES = Cases(
    ranks=(4, 5),
    axes="BATCHxHEADSxTOKENSxSIZE or BATCHxHEADSxQUERIESxKEYSxSIZE",
    standard=[
        Case((2, 12, 448, 64)),
        Case((1, 64, 512, 64)),
        Case((1, 32, 1, 4096, 128)),
        Case((1, 12, 1, 1024, 64)),
    ],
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
        Case((2, 1, 3, 40, 24), {"causal": "bottom_right", "key_lengths": (5, 4), "window": 3}),
    ],
)
OPS = [Op("attention", _sample, attention, _work, _CASES, stock=_stock, pytorch=_pytorch)]
