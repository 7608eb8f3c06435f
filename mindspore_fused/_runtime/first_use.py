"""Compares an accelerator's kernels with NumPy before they touch a user's data."""

from __future__ import annotations

import itertools
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import mindspore as ms
import numpy as np

from mindspore_fused._probes import LENGTHS, Mismatch, Output, Probe
from mindspore_fused._runtime.kernel import Backend, Kernel
from mindspore_fused._runtime.staging import compiling, without_amp

_PROBES = {
    "EmaUpdate": "ema",
    "LarsUpdate": "lars",
    "LarsScale": "lars",
    "ClipByGlobalNorm": "clip",
    "LayerNorm": "layer_norm",
    "ResidualLayerNorm": "layer_norm",
    "Gelu": "gelu",
}
_names = map("probe{}".format, itertools.count())
_FLOATS = {ms.float32: "float32", ms.float16: "float16", ms.bfloat16: "bfloat16"}


class _ThroughMindSpore:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.launches: Counter[str] = Counter()

    def put(self, values: np.ndarray, dtype: str) -> ms.Parameter:
        return ms.Parameter(ms.Tensor(values, _dtype(dtype)), next(_names), requires_grad=False)

    def get(self, tensor: ms.Tensor) -> np.ndarray:
        return np.asarray(tensor.asnumpy(), np.float64)

    def run(
        self,
        kernel: str,
        inputs: Sequence[Any],
        outputs: Sequence[Output],
        writes: Sequence[Any] = (),
    ) -> Sequence[Any]:
        dtypes, is_multi = tuple(_dtype(dtype) for _, dtype in outputs), len(outputs) > 1
        written = tuple(any(x is target for target in writes) for x in inputs) if writes else ()
        described = Kernel(
            kernel, lambda *_: dtypes if is_multi else dtypes[0], is_multi, None, written
        )
        results = without_amp(self._backend.bind(described), *inputs)
        self.launches[kernel] += 1
        return results if is_multi else [results]


def _dtype(name: str) -> Any:
    return ms.bool_ if name == "bool" else getattr(ms, name)


class FirstUse:
    """Probes an op once for each dtype, and attention also for each head size and layout."""

    def __init__(self, backend: Backend) -> None:
        self._name, self._device = backend.name, _ThroughMindSpore(backend)
        self._faults: dict[tuple[Any, ...], str | None] = {}

    def launches(self, kernel_name: str) -> int:
        return self._device.launches[kernel_name]

    def faults(self) -> list[str]:
        return list(filter(None, self._faults.values()))

    def fault(self, kernel: Kernel, tensors: Sequence[Any]) -> str | None:
        """Why this call must not get the kernel, if it must not."""
        if kernel.name in _PROBES:
            probe: tuple[Any, ...] = (_PROBES[kernel.name],)
        else:
            query, *_, bias = tensors
            probe = (
                "attention",
                query.shape[-1],
                kernel.name[-4:],
                None if bias is None else LENGTHS,
            )
        dtypes = {id(t.dtype): t.dtype for t in tensors if t is not None}.values()
        names = sorted({_FLOATS[dtype] for dtype in dtypes if dtype in _FLOATS}) or ["float32"]
        return next(filter(None, (self._verdict(name, *probe) for name in names)), None)

    def _verdict(self, dtype: str, method: str, *args: Any) -> str | None:
        key = (dtype, method, *args)
        if key not in self._faults:
            try:
                with compiling(False), np.errstate(all="ignore"):  # A wrong kernel gives any bits.
                    getattr(Probe(self._device, dtype), method)(*args)
                self._faults[key] = None
            except (Mismatch, RuntimeError) as error:
                self._faults[key] = f"{self._name} failed its check on first use: {error}"
                warnings.warn(f"{self._faults[key]}. The fallback runs instead", RuntimeWarning, 2)
        return self._faults[key]
