"""Calls the aot entry points on PyTorch's memory, as MindSpore would: scalars are in it too."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Callable

import numpy as np
import torch

from mindspore_fused._catalog._sample import Spec
from mindspore_fused._catalog._signature import Signature
from mindspore_fused._entry_points import EntryPoints


def _specs(tensors: Sequence[torch.Tensor | None]) -> list[Spec | None]:
    return [
        None if t is None else Spec(t.shape, str(t.dtype).removeprefix("torch.")) for t in tensors
    ]


class TorchDevice:
    def __init__(self, library: Path, name: str) -> None:
        self.name, self._stream = name, None
        self.entry_points = EntryPoints(ctypes.CDLL(str(library.resolve())))
        if name == "cuda":
            # Not the default stream, whose implicit ordering would hide a launch on the wrong one.
            torch.cuda.set_stream(torch.cuda.Stream())
            self._stream = torch.cuda.current_stream().cuda_stream

    def put(self, values: np.ndarray, dtype: str) -> torch.Tensor:
        return torch.tensor(values, dtype=getattr(torch, dtype)).to(self.name)

    def get(self, tensor: torch.Tensor) -> np.ndarray:
        return tensor.cpu().double().numpy()

    def wait(self) -> None:
        """Raises if a kernel has faulted."""
        if self.name == "cuda":
            torch.cuda.synchronize()

    def run(
        self, kernel: Signature, inputs: Sequence[Any], outputs: Sequence[Spec]
    ) -> list[torch.Tensor]:
        launch, results = self.prepared(kernel, inputs, outputs)
        launch()
        return results

    def prepared(
        self, kernel: Signature, inputs: Sequence[Any], outputs: Sequence[Spec]
    ) -> tuple[Callable[[], None], list[torch.Tensor]]:
        """A call that does nothing but launch, and its outputs."""
        tensors = [
            torch.tensor(x, device=self.name) if isinstance(x, (int, float)) else x for x in inputs
        ]
        for shape, dtype in outputs:
            if shape is None:
                shape = (self.entry_points.workspace(kernel.name, _specs(tensors)),)
            tensors.append(torch.full(shape, np.nan, dtype=getattr(torch, dtype), device=self.name))
        addresses = [None if t is None else t.data_ptr() for t in tensors]
        stream = ctypes.c_void_p(self._stream)
        call = self.entry_points.prepared(kernel.name, addresses, _specs(tensors), stream)

        def launch(_kept_alive: Any = tensors) -> None:
            if call():
                raise RuntimeError(f"{kernel.name}: {self.entry_points.last_error()}")

        return launch, tensors[len(inputs) :]
