"""Calls an entry point on plain memory, for arguments that MindSpore would not pass."""

import ctypes
import math
import mmap
import os
from functools import cache

import numpy as np

from mindspore_fused._catalog import SAMPLES
from mindspore_fused._catalog._sample import Spec
from mindspore_fused._probes import calls
from tests.backends import BEST_CPU

_SCALARS = {int: np.int64, float: np.float32}
_EXCHANGE = np.zeros(2**25, np.uint8)  # At least Context::kExchangeSize.
_CONTEXT = (ctypes.c_void_p * 2)(None, _EXCHANGE.ctypes.data)  # Ascend's. Others ignore it here.


def launch(entry_points, kernel, *args):
    """Returns the status. Arguments are arrays, numbers and None: inputs, then outputs."""
    arrays = list(map(as_array, args))
    addresses = [None if x is None else x.ctypes.data for x in arrays]
    return entry_points.prepared(kernel, addresses, list(map(spec_of, arrays)), _CONTEXT)()


def as_array(arg):
    return np.array(arg, _SCALARS[type(arg)]) if type(arg) in _SCALARS else arg


def spec_of(array):
    return None if array is None else Spec(array.shape, array.dtype.name)


_PIECE = 2**22
_MAP_FIXED = 0x10
_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]


def huge_zeros(shape, dtype):
    """Gigabytes of addresses in megabytes of memory: all but the end is one piece, repeated."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    array = np.frombuffer(mmap.mmap(-1, size), dtype).reshape(shape)
    piece = os.memfd_create("piece")
    os.ftruncate(piece, _PIECE)
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    for at in range(array.ctypes.data, array.ctypes.data + size - 2 * _PIECE, _PIECE):
        assert _libc.mmap(at, _PIECE, access, flags, piece, 0) == at
    os.close(piece)
    return array


class InProcess:
    """A Device for the probes, in float32 and float16."""

    def __init__(self, entry_points):
        self._entry_points = entry_points

    def put(self, values, dtype):
        return np.array(values, dtype)

    def get(self, tensor):
        return tensor.astype(np.float64)

    def launch(self, kernel, args):
        assert launch(self._entry_points, kernel.name, *args) == 0

    def run(self, kernel, inputs, outputs):
        floats = self._entry_points.workspace(kernel.name, [spec_of(as_array(x)) for x in inputs])
        results = [np.zeros(floats if shape is None else shape, dtype) for shape, dtype in outputs]
        self.launch(kernel, [*inputs, *results])
        return results


@cache
def recorded_calls(dtype="float32"):
    """Each call that the catalog's variants make: the sample, the kernel and its arguments."""
    recorded = []

    class Recorder(InProcess):
        def launch(self, kernel, args):
            recorded.append((sample, kernel, args))
            super().launch(kernel, args)

    for sample in [variant for samples in SAMPLES.values() for variant in samples.variants]:
        list(calls(Recorder(BEST_CPU.backend.entry_points), sample, dtype))
    return recorded
