"""The CUDA backend."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mindspore_fused._runtime.aot import AotBackend
from mindspore_fused._runtime.first_use import FirstUse
from mindspore_fused._runtime.kernel import Kernel, Unavailable
from mindspore_fused._runtime.libraries import PACKAGE

_LARGEST_HEAD = 128


class CudaBackend(AotBackend):
    def __init__(self, name: str, path: Path) -> None:
        super().__init__(name, path)
        self.first_use = FirstUse(self)

    def refusal(self, kernel: Kernel, tensors: Sequence[Any]) -> str | None:
        if kernel.name.startswith("Attention") and not 0 < tensors[0].shape[-1] <= _LARGEST_HEAD:
            return f"CUDA attention needs a fixed head size of at most {_LARGEST_HEAD}"
        return None


def load() -> CudaBackend:
    path = PACKAGE / "libmsf_cuda.so"
    if not path.exists():
        raise Unavailable(
            "the CUDA kernels were not built. Reinstall with nvcc and MINDSPORE_FUSED_CUDA=1"
        )
    return CudaBackend("cuda", path)
