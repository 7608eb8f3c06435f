"""Calls an entry point on plain memory, for arguments that MindSpore would not pass."""

import ctypes
import math
import mmap
import os

import numpy as np

_SCALARS = {int: np.int64, float: np.float32}
_EXCHANGE = np.zeros(2**23, np.uint8)
_CONTEXT = (ctypes.c_void_p * 2)(None, _EXCHANGE.ctypes.data)  # Ascend's. Others ignore it here.


def _array(item_type, items):
    return (item_type * len(items))(*items)


def launch(library, kernel, *args):
    """Returns the status. Arguments are arrays, numbers and None: inputs, then outputs."""
    arrays = [np.array(x, _SCALARS[type(x)]) if type(x) in _SCALARS else x for x in args]
    shapes = [_array(ctypes.c_int64, np.shape(x)) for x in arrays]
    return library[kernel](
        len(arrays),
        _array(ctypes.c_void_p, [None if x is None else x.ctypes.data for x in arrays]),
        _array(ctypes.c_int, list(map(len, shapes))),
        _array(ctypes.POINTER(ctypes.c_int64), shapes),
        _array(ctypes.c_char_p, [b"none" if x is None else x.dtype.name.encode() for x in arrays]),
        _CONTEXT,
        None,
    )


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
    """A Device for the probes, in float32 and float16. It keeps the bits of all that they read."""

    def __init__(self, library):
        self.library, self.results = library, []

    def put(self, values, dtype):
        return np.array(values, dtype)

    def get(self, tensor):
        self.results.append(tensor.tobytes())
        return tensor.astype(np.float64)

    def run(self, kernel, inputs, outputs, writes=()):
        results = [np.zeros(2**18 if shape is None else shape, dtype) for shape, dtype in outputs]
        assert launch(self.library, kernel, *inputs, *results) == 0
        return results
