"""Calls entry points on random inputs, and compares what they give with the float64 reference.

A `Device` says how to reach the entry points. So the same probes serve the check on first use, a
GPU without MindSpore, and the sanitizers. Like `_reference`, this file needs only NumPy.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from mindspore_fused import _reference as reference

Shape = tuple[int, ...]
Output = tuple[Any, str]  # A shape and a dtype.

WORKSPACE: Output = (None, "float32")  # The library knows its size.
LENGTHS = (70, 90)  # Of queries and keys: more than one tile, and ragged.
TOLERANCE = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}  # Of the largest value.


class Device(Protocol):
    def put(self, values: np.ndarray, dtype: str) -> Any: ...
    def get(self, tensor: Any) -> np.ndarray: ...
    def run(
        self,
        kernel: str,
        inputs: Sequence[Any],
        outputs: Sequence[Output],
        writes: Sequence[Any] = (),
    ) -> Sequence[Any]:
        """An input is a tensor, a number or None. `writes` are those that are updated in place."""


class Mismatch(Exception):
    pass


def exact_in_16_bits(values: np.ndarray) -> np.ndarray:
    """Multiples of 1/32 below 8 are."""
    return np.round(values * 32) / np.float32(32)


def relative_error(got: np.ndarray, want: np.ndarray, least_scale: float = 1e-9) -> float:
    return float(np.abs(got - want).max(initial=0) / np.abs(want).max(initial=least_scale))


class Probe:
    """Each method runs one op's kernels, forward and backward, and raises Mismatch."""

    def __init__(self, device: Device, dtype: str) -> None:
        self._device, self._dtype, self._rng = device, dtype, np.random.default_rng(0)

    def _random(self, *shapes: Shape, dtype: str = "") -> tuple[list[Any], list[Any]]:
        values = [exact_in_16_bits(self._rng.normal(size=shape)) for shape in shapes]
        return values, [self._device.put(array, dtype or self._dtype) for array in values]

    def _like(self, *arrays: np.ndarray) -> list[Output]:
        return [(array.shape, self._dtype) for array in arrays]

    def _compare(self, kernel: str, got: Sequence[Any], want: Sequence[np.ndarray]) -> None:
        for i, (tensor, wanted) in enumerate(zip(got, want)):
            error = relative_error(self._device.get(tensor), wanted, least_scale=0.1)
            if not error <= TOLERANCE[self._dtype]:
                raise Mismatch(f"{kernel} in {self._dtype}: result {i} is off by {error:.1e}")

    def _check(
        self, kernel: str, inputs: Sequence[Any], outputs: Sequence[Output], want: Sequence[Any]
    ) -> Sequence[Any]:
        got = self._device.run(kernel, inputs, outputs)
        self._compare(kernel, got, want)
        return got

    def ema(self, sizes: Sequence[int] = (5, 9001)) -> None:
        shapes = [(size,) for size in sizes]
        (s, shadows), (p, params) = self._random(*shapes, dtype="float32"), self._random(*shapes)
        self._device.run("EmaUpdate", [*shadows, *params, 0.25], [WORKSPACE], shadows)
        self._compare("EmaUpdate", shadows, [reference.ema(*pair, 0.75) for pair in zip(s, p)])

    def lars(self, sizes: Sequence[int] = (5, 9001)) -> None:
        shapes = [(size,) for size in sizes]
        (w, weights), (g, grads), (v, velocities) = (self._random(*shapes) for _ in range(3))
        lists = [self._device.put(np.ones(len(sizes)), "float32"), *weights, *grads]
        settings = (0.5, 0.25, 0.75, 0.0, 0.5, 1e-5, 2.0, 0)
        rule: Any = {"weight_decay": 0.25, "coefficient": 0.5, "loss_scale": 2.0}
        scaled = [reference.lars_gradient(*pair, 0.5, **rule) for pair in zip(w, g)]
        self._check("LarsScale", [*lists, *settings], [*self._like(*g), WORKSPACE], scaled)
        targets = weights + velocities
        self._device.run("LarsUpdate", [*lists, *velocities, *settings], [WORKSPACE], targets)
        steps = [reference.lars(a, b, c, 0.5, momentum=0.75, **rule) for a, b, c in zip(w, g, v)]
        self._compare("LarsUpdate", targets, [step[i] for i in (0, 1) for step in steps])

    def clip(self, sizes: Sequence[int] = (5, 9001)) -> None:
        x, tensors = self._random(*[(size,) for size in sizes])
        limit = math.sqrt(sum(sizes)) / 2
        inputs = [self._device.put(np.zeros(len(sizes)), "int8"), *tensors, limit]
        want = reference.clip_by_global_norm(x, limit)
        self._check("ClipByGlobalNorm", inputs, [*self._like(*x), WORKSPACE], want)

    def layer_norm(self, rows: int = 5, cols: int = 776) -> None:
        (x, r, dy), (on_x, on_r, on_dy) = self._random(*[(rows, cols)] * 3)
        (w, b), affine = self._random((cols,), (cols,), dtype="float32")
        y, backward = reference.layer_norm(x, w, b)
        self._check("LayerNorm", [on_x, *affine, 1e-5], self._like(x), [y])
        want = [reference.layer_norm(x + r, w, b)[0], x + r]
        self._check("ResidualLayerNorm", [on_x, on_r, *affine, 1e-5], self._like(x, x), want)
        dx, *dparameters = backward(dy)
        outputs = [*self._like(x), *[((cols,), "float32")] * 2, WORKSPACE]
        inputs = [on_x, on_dy, on_r, affine[0], 1e-5]
        self._check("LayerNormGrad", inputs, outputs, [dx + r, *dparameters])

    def gelu(self, rows: int = 5, cols: int = 776) -> None:
        (x, dy, b), (on_x, on_dy, on_b) = self._random((rows, cols), (rows, cols), (cols,))
        like_x = self._like(x)
        for use_tanh, form in enumerate(("none", "tanh")):
            y, backward = reference.gelu(x, None, form)
            self._check("Gelu", [on_x, None, use_tanh], like_x, [y])
            self._check("GeluGrad", [on_x, on_dy, use_tanh], like_x, backward(dy))
            y, backward = reference.gelu(x, b, form)
            self._check("Gelu", [on_x, on_b, use_tanh], like_x, [y])
            outputs = [*like_x, ((cols,), "float32"), WORKSPACE]
            self._check("BiasGeluGrad", [on_x, on_dy, on_b, use_tanh], outputs, backward(dy))

    def attention(
        self,
        head_size: int = 64,
        layout: str = "BHSD",
        bias: Shape | None = None,
        lengths: tuple[int, int] = LENGTHS,
        causal: int = 2,
        is_masked: bool = True,
        batch: int = 1,
    ) -> None:
        def shape(heads: int, length: int) -> Shape:
            return tuple({"B": batch, "H": heads, "S": length, "D": head_size}[a] for a in layout)

        of_query, of_key = shape(2, lengths[0]), shape(1, lengths[1])
        (q, k, v, dout), (*qkv, on_dout) = self._random(of_query, of_key, of_key, of_query)
        (b,), (on_bias,) = ([None], [None]) if bias is None else self._random(bias)
        blocked = self._rng.random(lengths) < 0.2 if is_masked else None
        mask = None if blocked is None else self._device.put(blocked, "bool")
        corner = (False, "top_left", "bottom_right")[causal]
        out, backward = reference.attention(q, k, v, blocked, b, corner, layout=layout)
        *dqkv, dbias = backward(dout)

        outputs = [*self._like(q), ((*q.shape[:3], 2), "float32")]
        rest = [mask, on_bias, None, causal]
        saved = [*qkv, *self._check(f"Attention{layout}", [*qkv, *rest], outputs, [out]), on_dout]
        outputs = [*self._like(q, k, v), WORKSPACE]
        self._check(f"AttentionGrad{layout}", [*saved, *rest], outputs, dqkv)
        if b is not None:
            inputs = [*saved, on_bias, mask, None, causal]
            self._check(f"AttentionBiasGrad{layout}", inputs, self._like(b), [dbias])


# A method's name and arguments. Together they reach every variant of every kernel, and its edges.
_LISTS = [(0, 1, 7, 8192, 0, 8195, 70001), tuple(range(200))]
_MATRICES = [(0, 8), (1, 1), (3, 7), (9, 320), (2, 8192), (2, 8193), (2, 16392), (300, 24)]
EDGES: list[tuple[Any, ...]] = [
    *[(op, sizes) for op in ("ema", "lars", "clip") for sizes in _LISTS],
    *[(op, *shape) for op in ("layer_norm", "gelu") for shape in _MATRICES],
    ("attention", 64, "BHSD", None, (130, 200), 0, False),
    ("attention", 128, "BSHD", None, (200, 130), 2, True, 2),
    ("attention", 64, "SBHD", None, (65, 65), 1, False, 2),
    ("attention", 64, "BHSD", None, (1, 2)),
    ("attention", 64, "BHSD", None, (3, 0)),
    ("attention", 5, "BHSD", (70, 90)),
    ("attention", 24, "BSHD", (2, 1, 90)),
    ("attention", 64, "SBHD", (70, 1), (70, 90), 0, True, 2),
    ("attention", 100, "BHSD", (2, 2, 33, 40), (33, 40), 1, True, 2),
    ("attention", 104, "BHSD", (40,), (33, 40)),
]
