"""sum = (sum + deviation * z) * scale, for the standard normal z of csrc/core/normal.h.

The private train step uses it, and it is not public.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mindspore_fused._catalog._meaning import Array
from mindspore_fused._catalog._sample import SMALL_LIST, Sample, list_samples
from mindspore_fused._catalog._signature import (
    Each,
    Fixed,
    Float32,
    Scalar,
    Signature,
    Updated,
    Workspace,
)

_WORD = 2**32 - 1


def philox(counter: Sequence[Array], key: Sequence[int]) -> tuple[Array, ...]:
    """Philox4x32-10. Each of the counter's four words may be an array."""
    a, b, c, d = (np.atleast_1d(word & _WORD).astype(np.uint64) for word in counter)
    for turn in range(10):
        first, second = (key[0] + turn * 0x9E3779B9) & _WORD, (key[1] + turn * 0xBB67AE85) & _WORD
        of_a, of_c = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = of_c >> 32 ^ b ^ first, of_c & _WORD, of_a >> 32 ^ d ^ second, of_a & _WORD
    return a, b, c, d


def box_muller(first: Array, second: Array) -> tuple[Array, Array]:
    """Two words give 40 bits to the radius and 24 to the angle."""
    radius = np.sqrt(-2 * np.log(((first << 8 | second & 255) + 0.5) / 2**40))
    angle = 2 * np.pi * ((second >> 8) + 0.5) / 2**24
    return radius * np.cos(angle), radius * np.sin(angle)


def normals(key: Array, counter: Array, tensor: int, first: int, stop: int) -> Array:
    """z for the elements [first, stop) of the list's tensor of that index."""
    quads = np.arange(first // 4, -(-stop // 4))
    place = quads, quads >> 32 << 16 | tensor
    a, b, c, d = philox((*place, *map(int, counter)), list(map(int, key)))
    z = np.stack([*box_muller(a, b), *box_muller(c, d)], axis=-1).ravel()
    return z[first % 4 :][: stop - first]


def _noised(
    sums: Sequence[Array], key: Array, counter: Array, deviation: float, scale: float
) -> dict[str, Array]:
    noise = [normals(key, counter, i, 0, s.size).reshape(s.shape) for i, s in enumerate(sums)]
    return {"sums": [(s + deviation * z) * scale for s, z in zip(sums, noise)]}


# The counter is (step, stream).
ADD_NOISE = Signature(
    "AddNoise",
    {
        "sums": Updated(Each(Float32())),
        "key": Fixed("int32", "2"),
        "counter": Fixed("int32", "2"),
        "deviation": Scalar,
        "scale": Scalar,
    },
    {"workspace": Workspace},
    _noised,
)

_LISTS = list_samples(Sample(ADD_NOISE, shapes=SMALL_LIST, deviation=1.5, scale=0.25))
# A huge sample's last element is compared with a tensor of one, which draws other noise.
SAMPLES = replace(_LISTS, huge=[sample.but(deviation=0.0) for sample in _LISTS.huge])
OPS = ()
