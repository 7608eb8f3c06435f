"""The CUDA backend."""

from __future__ import annotations

from mindspore_fused._runtime.aot import AotBackend
from mindspore_fused._runtime.libraries import PACKAGE, Unavailable


class CudaBackend(AotBackend):
    is_checked_on_first_use = True


def load() -> CudaBackend:
    path = PACKAGE / "libmsf_cuda.so"
    if not path.exists():
        raise Unavailable(
            "the CUDA kernels were not built. Reinstall with nvcc and MINDSPORE_FUSED_CUDA=1"
        )
    return CudaBackend("cuda", path)
