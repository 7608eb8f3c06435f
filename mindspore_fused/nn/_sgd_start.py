"""Stock's SGD does not dampen its first step with momentum. Ones in `stat` mark it as to come."""

from __future__ import annotations

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn

from mindspore_fused.nn._scalars import as_setting, read, where
from mindspore_fused.ops._copy import copy_into
from mindspore_fused.ops._global_norm import global_norm


@ms.jit_class
class SgdStart:
    def __init__(self, sgd: nn.SGD) -> None:
        self.marks, self.velocities = tuple(sgd.stat), tuple(sgd.accum)
        self.smallest = min(self.marks, key=lambda mark: mark.size or np.inf)
        self.momentum, self.dampening = sgd.momentum, sgd.dampening

    def next_dampening(self, is_taken: Any) -> float | Tensor:
        """Call it before each step: it clears the marks."""
        # Not one of its elements, which would be a view of what the copy writes as it runs.
        is_first = read(global_norm((self.smallest,)))
        clears = where(is_taken, where(read(self.momentum) > 0, is_first, 0.0), 0.0)
        if isinstance(clears, Tensor) or clears:
            copy_into(self.marks, self.velocities, clears)  # Which are still zero then.
        if self.dampening == 0:
            return 0.0
        return as_setting(where(is_first > 0, 0.0, self.dampening))
