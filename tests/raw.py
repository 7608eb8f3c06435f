"""Calls an entry point on plain memory, for arguments that MindSpore would not pass."""

import ctypes
import math
import mmap
import os
from dataclasses import dataclass

import numpy as np

from mindspore_fused import _host


@dataclass
class _Tensor:
    array: np.ndarray

    shape = property(lambda self: self.array.shape)
    dtype = property(lambda self: self.array.dtype)

    def data_ptr(self):
        return self.array.ctypes.data

    def is_contiguous(self):
        return self.array.flags.c_contiguous


def launch(library, kernel, *args):
    """Returns the status. Arguments are arrays, numbers and None: inputs, then outputs."""
    entry = ctypes.cast(library[kernel], ctypes.c_void_p).value
    names = {arg.dtype: arg.dtype.name for arg in args if isinstance(arg, np.ndarray)}
    wrapped = tuple(_Tensor(arg) if isinstance(arg, np.ndarray) else arg for arg in args)
    return _host.launch(entry, wrapped, names)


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
