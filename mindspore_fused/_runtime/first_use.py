"""Compares an accelerator's kernels with NumPy before they touch a user's data."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Sequence
from typing import Any

from mindspore_fused._catalog import SAMPLES
from mindspore_fused._catalog._sample import FLOATS, Sample
from mindspore_fused._catalog._signature import Signature
from mindspore_fused._entry_points import EntryPoints
from mindspore_fused._probes import is_accepted
from mindspore_fused._runtime.probe_device import ProbeDevice


class FirstUse:
    """Runs the variants that hold a kernel: once for each dtype, and each width if that matters."""

    def __init__(self, backend_name: str, device: ProbeDevice, entry_points: EntryPoints) -> None:
        self._name, self._device, self._entry_points = backend_name, device, entry_points
        self._of_kernels: dict[tuple[Signature, str, int | None], str | None] = {}
        self._of_samples: dict[tuple[Sample, str, int | None], str | None] = {}

    def faults(self) -> list[str]:
        return list(filter(None, self._of_samples.values()))

    def fault(
        self, kernel: Signature, dtypes: Collection[str], tensors: Sequence[Any]
    ) -> str | None:
        """Why a call on tensors of these dtypes must not get the kernel, if it must not."""
        width = tensors[0].shape[-1] if kernel.is_specialised_by_width else None
        for dtype in [name for name in FLOATS if name in dtypes] or ["float32"]:
            key = kernel, dtype, width
            if key not in self._of_kernels:
                self._of_kernels[key] = self._first_fault(*key)
            if self._of_kernels[key]:
                return self._of_kernels[key]
        return None

    def _first_fault(self, kernel: Signature, dtype: str, width: int | None) -> str | None:
        variants = [v for file in SAMPLES.values() for v in file.variants if kernel in v.kernels]
        if not variants:
            raise LookupError(f"no sample in the catalog's variants runs {kernel.name}")
        for variant in variants:
            key = variant, dtype, width
            if key not in self._of_samples:
                sample = variant if width is None else variant.with_width(width)
                self._of_samples[key] = self._probed(sample, dtype)
            if self._of_samples[key]:
                return self._of_samples[key]
        return None

    def _probed(self, sample: Sample, dtype: str) -> str | None:
        if not is_accepted(self._entry_points, sample, dtype):
            return None
        if (difference := self._device.fault(sample, dtype)) is None:
            return None
        fault = f"{self._name} failed its check on first use: {difference}"
        warnings.warn(f"{fault}. The fallback runs instead", RuntimeWarning, 2)
        return fault
