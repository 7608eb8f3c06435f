"""Eager calls of CPU kernels on the caller's thread, gradients included.

Each hand-over between the caller and MindSpore's queue costs up to a millisecond, and while the
queue runs an op the caller spins on a core that the kernel could use.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np
from mindspore import Tensor

from mindspore_fused._entry_points import EntryPoints
from mindspore_fused._runtime import eager_lock
from mindspore_fused._runtime.amp import without_amp
from mindspore_fused._runtime.autograd import is_differentiating, record
from mindspore_fused._runtime.dtypes import NAMES
from mindspore_fused._runtime.kernel import Bind, Kernel, Op
from mindspore_fused._runtime.libraries import host
from mindspore_fused._runtime.private_apis import address_of, dtype_of, is_contiguous, shape_of

_ERRORS = {1: ValueError, 2: MemoryError}  # By Status, in csrc/core/aot.h.
_READERS = (shape_of, dtype_of, address_of, is_contiguous)
# Tensor has an abstract base, so to ask for it is slow with anything else.
_NOT_TENSORS = (type(None), int, float)

Shape = tuple[int, ...]


@cache
def _in_numpy(dtype: Any) -> np.dtype[Any]:
    return np.dtype(Tensor(np.zeros(1), dtype).asnumpy().dtype)  # NumPy has no name for bfloat16.


def empty_array(shape: Shape, dtype: np.dtype[Any]) -> np.ndarray:
    return np.ndarray(shape, dtype, host().Block(math.prod(shape) * dtype.itemsize))


def _empty(shape: Shape, dtype: Any) -> Tensor:
    """Unlike `mint.empty`, it does not go through the queue."""
    return Tensor.from_numpy(empty_array(shape, _in_numpy(dtype)))


class DirectCall:
    """One kernel. `queued` is the same through MindSpore, and `bind` gets others for its bprop."""

    def __init__(self, kernel: Kernel, entry_points: EntryPoints, queued: Op, bind: Bind) -> None:
        self._kernel, self._entry_points, self._queued, self._bind = (
            kernel,
            entry_points,
            queued,
            bind,
        )
        self._entry = entry_points.address(kernel.name)
        self._has_lists = kernel.signature.has_lists
        self._output_shapes = lru_cache(256)(self._infer_shapes)

    def __call__(self, *inputs: Any) -> Any:
        if self._has_lists:
            return self._on_lists(inputs)
        inputs = tuple(
            [
                x if isinstance(x, _NOT_TENSORS) or is_contiguous(x) else _contiguous(x)
                for x in inputs
            ]
        )
        if not is_differentiating():
            return self._launch(*inputs)
        if self._kernel.gradient is None:  # MindSpore raises if a gradient is asked of it.
            return self._queued(*inputs)
        return record(self._launch, *self._bprop, inputs)

    @cached_property
    def _bprop(self) -> tuple[Op, tuple[bool, ...]]:
        """And which of the inputs and the result it reads."""
        bprop = self._kernel.bprop(self._bind)
        assert bprop is not None
        names = list(inspect.signature(bprop).parameters)[:-1]
        return bprop, tuple(not name.startswith("_") for name in names)

    def _infer_shapes(self, *shapes: Shape) -> list[Shape]:
        infer = self._entry_points.address(f"{self._kernel.name}InferShape")
        several = self._kernel.signature.has_several_outputs
        return list(map(tuple, host().output_shapes(infer, several, shapes)))

    def _launch(self, *inputs: Any) -> Any:
        shapes = self._output_shapes(
            *[shape_of(x) for x in inputs if not isinstance(x, _NOT_TENSORS)]
        )
        dtypes = self._kernel.out_dtypes(
            [None if isinstance(x, _NOT_TENSORS) else dtype_of(x) for x in inputs]
        )
        outputs = tuple(map(_empty, shapes, dtypes))
        return self._result(self._status(inputs + outputs), inputs, outputs)

    def _on_lists(self, inputs: tuple[Any, ...]) -> Any:
        """That also spares MindSpore's cost of 10 microseconds an input."""
        kernel = self._kernel
        is_recorded = kernel.gradient is not None and is_differentiating()
        if is_recorded or any(o.dims not in ("", "1") for o in kernel.signature.outputs.values()):
            return self._queued(*inputs)
        outputs = tuple([_list_output(model, inputs) for model in kernel.output_models])
        status = self._status(inputs + outputs)
        if status is None and kernel.writes:  # MindSpore would write to a copy of any view.
            packed = [
                x if is_written else _contiguous(x) for x, is_written in zip(inputs, kernel.writes)
            ]
            status = self._status((*packed, *outputs))
        return self._result(status, inputs, outputs)

    def _status(self, arguments: tuple[Any, ...]) -> int | None:
        with eager_lock.lock:
            status: int | None = host().launch(self._entry, arguments, NAMES, _READERS)
        return status

    def _result(self, status: int | None, inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
        if status is None:  # Nothing ran: a tensor is strided, or has no memory yet.
            return self._queued(*inputs)
        if status != 0:
            raise _ERRORS.get(status, RuntimeError)(self._entry_points.last_error())
        return outputs if len(outputs) > 1 else outputs[0]


def _contiguous(given: Any) -> Any:
    is_strided = isinstance(given, Tensor) and not given.is_contiguous()
    return without_amp(given.contiguous) if is_strided else given


def _list_output(model: Any, inputs: tuple[Any, ...]) -> Tensor | None:
    if isinstance(model, int):
        return _empty(inputs[model].shape, inputs[model].dtype)
    if model.role == "workspace":
        return None  # On CPU an op on lists keeps its scratch on the heap.
    return Tensor.from_numpy(np.empty((), model.dtype))  # 0-d, as a reshape would wake the queue.
