"""Lets the probes reach a backend's kernels through MindSpore, as a user's eager call does."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any, Callable

import mindspore as ms
import numpy as np

from mindspore_fused._catalog._sample import Sample, Spec
from mindspore_fused._catalog._signature import Signature
from mindspore_fused._probes import Mismatch, probe
from mindspore_fused._runtime.amp import without_amp
from mindspore_fused._runtime.dtypes import BY_NAME
from mindspore_fused._runtime.kernel import Bind, Kernel
from mindspore_fused._runtime.staging import compiling

_names = map("probe{}".format, itertools.count())


@cache
def _kernel(signature: Signature, input_count: int) -> Kernel:
    return Kernel(signature, length=signature.list_length(input_count))


class ProbeDevice:
    def __init__(self, bind: Bind, has: Callable[[str], bool]) -> None:
        self._bind, self._has = bind, has
        self.launches: Counter[str] = Counter()

    def fault(self, sample: Sample, dtype: str) -> str | None:
        """How the kernels differ from their meaning on this sample, if they do."""
        try:
            with compiling(False), np.errstate(all="ignore"):  # A wrong kernel gives any bits.
                probe(self, sample, dtype)
        except (Mismatch, RuntimeError) as error:
            return str(error)
        return None

    def put(self, values: np.ndarray, dtype: str) -> ms.Parameter:
        # A copy, because a Tensor shares the memory of an array of its dtype.
        tensor = ms.Tensor(values.copy(), BY_NAME[dtype])
        return ms.Parameter(tensor, next(_names), requires_grad=False)

    def get(self, tensor: ms.Tensor) -> np.ndarray:
        return np.array(tensor.asnumpy(), np.float64)

    def run(
        self, kernel: Signature, inputs: Sequence[Any], outputs: Sequence[Spec]
    ) -> Sequence[Any]:
        if not self._has(kernel.name):
            raise Mismatch(f"it has no {kernel.name} kernel")
        results = without_amp(self._bind(_kernel(kernel, len(inputs))), *inputs)
        self.launches[kernel.name] += 1
        return results if kernel.has_several_outputs else [results]
