"""A user's callable on arguments of its own, with or without a backward pass."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Callable

import mindspore as ms
import numpy as np
from mindspore import ParameterTuple, Tensor, nn

from mindspore_fused._runtime import machine
from mindspore_fused._runtime.private_apis import Grad
from mindspore_fused.benchmark import _values
from mindspore_fused.benchmark._values import Arrays, as_array


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and bool(value.is_floating_point())


def _weights_of(function: Callable[..., Any]) -> dict[str, ms.Parameter]:
    cell = function.func if isinstance(function, partial) else function
    return {p.name: p for p in cell.trainable_params()} if isinstance(cell, nn.Cell) else {}


def _as_cell(function: Callable[..., Any]) -> nn.Cell:
    """MindSpore does not differentiate a primitive, and a graph finds zeros through a `partial`."""
    bound = function if isinstance(function, partial) else partial(function)
    inner, leading, keywords = bound.func, bound.args, bound.keywords

    class Call(nn.Cell):
        def construct(self, *args: Any) -> Any:
            return inner(*leading, *args, **keywords)

    return Call()


def _poison_the_pool(like: Arrays) -> None:
    """Else a kernel that writes only part of its result may find the rest there, already right."""
    sizes = [(math.ceil(array.nbytes / 4),) for array in like.values() if array.size]
    # Many blocks, since the next to be handed out need not be the last that was freed.
    words = sum(size for (size,) in sizes)
    copies = max(2, min(64, 1024 // max(len(sizes), 1), 2**24 // max(words, 1)))
    machine.wait()
    _poison = [ms.ops.full(size, -1, dtype=ms.int32) for size in sizes * copies]  # NaN, as floats.
    machine.wait()


class CallableSide:
    """Makes the first calls, and keeps what they gave. `call` then makes another."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        backward: bool,
        reference: CallableSide | None = None,
    ) -> None:
        # A side may write to its arguments, and must change neither the user's nor its rivals'.
        self._args = _values.mapped(_values.copied, tuple(args))
        self._held: list[Any] = []  # So that no other side's result gets this memory.
        self.call: Callable[[], Any] = partial(function, *self._args)
        weights = _weights_of(function)

        def state() -> Arrays:
            named = {f"the weight {name}": as_array(weight) for name, weight in weights.items()}
            return _values.arrays(self._args, "args") | named

        before = state()
        expected: Arrays = reference.results if reference else {}
        returned = self._called(expected)
        self.results: Arrays = _values.arrays(returned, "result")
        self.state = state()
        self.written = _values.changed(before, self.state)
        if self.written:  # An optimizer returns one flag, or one for each weight.
            self.results = {path: a for path, a in self.results.items() if a.dtype != bool}
        # It shows what the first did to any state that we cannot see.
        again = _values.arrays(self._called(expected), "result")
        self.later_results = {path: again[path] for path in self.results if path in again}
        self.gradients: Arrays = {}
        if backward:
            self._differentiate(function, weights, returned, reference)

    def _called(self, expected: Arrays) -> Any:
        _poison_the_pool(expected)
        self._held.append(self.call())
        machine.wait()
        return self._held[-1]

    def _differentiate(
        self,
        function: Callable[..., Any],
        weights: dict[str, ms.Parameter],
        returned: Any,
        reference: CallableSide | None,
    ) -> None:
        tensors = {f"args[{i}]": arg for i, arg in enumerate(self._args) if isinstance(arg, Tensor)}
        if not any(_is_float(leaf) for _, leaf in _values.leaves(returned)):
            raise ValueError("backward=True needs a float Tensor among the results")
        if not weights and not any(map(_is_float, tensors.values())):
            raise ValueError("backward=True needs a float Tensor argument, or a Cell with weights")
        rng = np.random.default_rng(0)

        # Random, because with ones the gradient of a softmax or a norm is zero.
        def gradient_of(output: Any) -> Any:
            if not _is_float(output):
                return output
            return Tensor(np.asarray(rng.standard_normal(output.shape), np.float32), output.dtype)

        with_gradients = Grad(get_all=True, get_by_list=True, sens_param=True, get_value=True)
        step = with_gradients(_as_cell(function), ParameterTuple(weights.values()))
        self.call = partial(step, *self._args, _values.mapped(gradient_of, returned))
        expected = reference.results | reference.gradients if reference else {}
        _, (of_tensors, of_weights) = self._called(expected)
        inputs = [*tensors.items(), *weights.items()]
        self.gradients = {
            f"the gradient of {name}": as_array(gradient)
            for (name, tensor), gradient in zip(inputs, (*of_tensors, *of_weights))
            if _is_float(tensor)
        }
