"""Calls the aot entry points on PyTorch's memory, as MindSpore would: scalars are in it too."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Callable

import numpy as np
import torch

from mindspore_fused._probes import Output


def _array(item_type: Any, items: Sequence[Any]) -> Any:
    return (item_type * len(items))(*items)


def _shapes(tensors: Sequence[torch.Tensor | None]) -> tuple[Any, Any]:
    shapes = [() if t is None else t.shape for t in tensors]
    dims = [_array(ctypes.c_int64, shape) for shape in shapes]
    return _array(ctypes.c_int, list(map(len, shapes))), _array(
        ctypes.POINTER(ctypes.c_int64), dims
    )


class TorchDevice:
    def __init__(self, library: Path, name: str) -> None:
        self.name, self._library, self._stream = name, ctypes.CDLL(str(library.resolve())), None
        if name == "cuda":
            # Not the default stream, whose implicit ordering would hide a launch on the wrong one.
            torch.cuda.set_stream(torch.cuda.Stream())
            self._stream = torch.cuda.current_stream().cuda_stream

    def put(self, values: np.ndarray, dtype: str) -> torch.Tensor:
        return torch.tensor(values, dtype=getattr(torch, dtype)).to(self.name)

    def get(self, tensor: torch.Tensor) -> np.ndarray:
        return tensor.cpu().double().numpy()

    def run(
        self, kernel: str, inputs: Sequence[Any], outputs: Sequence[Output], writes: Any = ()
    ) -> list[torch.Tensor]:
        return self.prepared(kernel, inputs, outputs)()

    def prepared(
        self, kernel: str, inputs: Sequence[Any], outputs: Sequence[Output]
    ) -> Callable[[], list[torch.Tensor]]:
        """A call that does nothing but launch."""
        tensors = [
            torch.tensor(x, device=self.name) if isinstance(x, (int, float)) else x for x in inputs
        ]
        workspace = self._library[f"{kernel}Workspace"]
        workspace.restype = ctypes.c_int64
        for shape, dtype in outputs:
            shape = (workspace(*_shapes(tensors)),) if shape is None else shape
            tensors.append(torch.full(shape, np.nan, dtype=getattr(torch, dtype), device=self.name))
        addresses = _array(ctypes.c_void_p, [None if t is None else t.data_ptr() for t in tensors])
        names = ["none" if t is None else str(t.dtype).removeprefix("torch.") for t in tensors]
        dtypes = _array(ctypes.c_char_p, [name.encode() for name in names])
        arguments = (len(tensors), addresses, *_shapes(tensors), dtypes)
        entry, stream = self._library[kernel], ctypes.c_void_p(self._stream)

        def launch() -> list[torch.Tensor]:
            if status := entry(*arguments, stream, None):
                raise RuntimeError(f"{kernel} failed with status {status}")
            return tensors[len(inputs) :]

        return launch
