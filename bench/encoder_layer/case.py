"""One call of a BERT-base encoder layer, post-norm and batch first, as every side gets it."""

from __future__ import annotations

from typing import Callable, NamedTuple

import numpy as np

WIDTH, HEADS, HIDDEN = 768, 12, 3072

Step = Callable[[], list[np.ndarray]]  # The result, and with backward the gradients.


class Case(NamedTuple):
    batch: int
    length: int
    backward: bool = False

    def __str__(self) -> str:
        return f"{self.batch}x{self.length}" + " with backward" * self.backward

    def input_and_gradient(self) -> np.ndarray:
        shape = (2, self.batch, self.length, WIDTH)
        return np.random.default_rng(0).standard_normal(shape, np.float32)


def weights() -> list[np.ndarray]:
    """In the order of MindSpore's Parameters, which is also PyTorch's."""
    rng, found = np.random.default_rng(1), []
    for shape in (3 * WIDTH, WIDTH), (WIDTH, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN):
        found += [rng.normal(0, 0.02, shape), rng.normal(0, 0.02, shape[0])]
    found += [rng.normal(mean, 0.02, WIDTH) for mean in (1, 0, 1, 0)]
    return [values.astype(np.float32) for values in found]
