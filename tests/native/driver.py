"""A Device for the probes that runs kernels in driver.cpp."""

import itertools
import struct
import subprocess
from dataclasses import dataclass

import mindspore as ms
import numpy as np

from tests.raw import as_array

_BFLOAT16 = ms.Tensor(np.zeros(1), ms.bfloat16).asnumpy().dtype
_WORKSPACE, _GUARDING_STARTS, _GUARDING_ENDS = range(3)


def _numbers(*values):
    return struct.pack(f"{len(values)}q", *values)


def _sized(data):
    return _numbers(len(data)) + data


def _encoded(array):
    if array is None:
        return _sized(b"none") + _numbers(0) + _sized(b"")
    name = array.dtype.name.encode()
    return _sized(name) + _numbers(array.ndim, *array.shape) + _sized(array.tobytes())


@dataclass
class Driver:
    process: subprocess.Popen

    def put(self, values, dtype):
        return np.array(values, _BFLOAT16 if dtype == "bfloat16" else dtype)

    def get(self, tensor):
        return tensor.astype(np.float64)

    def _ask(self, request, function, args):
        """The function's result, and each argument's bytes."""
        header = _numbers(request) + _sized(function.encode()) + _numbers(len(args))
        self.process.stdin.write(b"".join(itertools.chain([header], map(_encoded, args))))
        self.process.stdin.flush()
        result = self.process.stdout.read(8)
        assert result, f"the driver died in {function}: see its stderr"
        sizes = [0 if arg is None else arg.nbytes for arg in args]
        return struct.unpack("q", result)[0], list(map(self.process.stdout.read, sizes))

    def run(self, kernel, inputs, outputs):
        name, args = kernel.name, list(map(as_array, inputs))
        slots = kernel.flat_inputs(kernel.list_length(len(inputs)))
        for shape, dtype in outputs:
            shape = self._ask(_WORKSPACE, f"{name}Workspace", args)[0] if shape is None else shape
            args.append(self.put(np.full(shape, np.nan), dtype))
        for request in (_GUARDING_STARTS, _GUARDING_ENDS):
            status, contents = self._ask(request, name, args)
            assert status == 0
        for i, (arg, content) in enumerate(zip(args, contents)):
            if i >= len(inputs) or slots[i].argument.is_updated:
                arg[...] = np.frombuffer(content, arg.dtype).reshape(arg.shape)
            elif arg is not None:
                assert content == arg.tobytes(), f"{name} wrote to input {i}"
        return args[len(inputs) :]
