"""Each op, declared once and in NumPy alone. All that runs, checks or times every op loops over it.

A file here whose name has no leading underscore is found by itself. It defines `SAMPLES`, which
reach its entry points, and `OPS`, its functions in `mindspore_fused.ops`.
"""

from __future__ import annotations

import importlib
import pkgutil

from mindspore_fused._catalog._op import Op
from mindspore_fused._catalog._sample import Samples
from mindspore_fused._catalog._signature import Signature

_FILES = {
    found.name: importlib.import_module(f"{__name__}.{found.name}")
    for found in pkgutil.iter_modules(__path__)
    if not found.name.startswith("_")
}

SAMPLES: dict[str, Samples] = {name: file.SAMPLES for name, file in _FILES.items()}
OPS: dict[str, Op] = {op.name: op for file in _FILES.values() for op in file.OPS}
SIGNATURES: dict[str, Signature] = {
    kernel.name: kernel
    for samples in SAMPLES.values()
    for sample in samples.variants
    for kernel in sample.kernels
}
