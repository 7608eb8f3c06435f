"""A user's callable on arguments of its own, with or without a backward pass."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from numbers import Number
from typing import Any, Callable

import numpy as np
from mindspore import Parameter, ParameterTuple, Tensor, nn

from mindspore_fused._runtime import machine
from mindspore_fused._runtime.private_apis import Grad

Arrays = dict[str, np.ndarray]  # By a name for messages, such as "result[1]".


def leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The tensors, arrays and numbers in nested tuples, lists and dicts."""
    if isinstance(value, (tuple, list, Mapping)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, f"{name}[{key!r}]")
    elif isinstance(value, Number) or hasattr(value, "__array__"):
        yield name, value


def as_array(leaf: Any) -> np.ndarray:
    """A copy, since later calls may write to the original."""
    return np.array(leaf.asnumpy() if isinstance(leaf, Tensor) else leaf)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (tuple, list, ParameterTuple):
        return type(value)([_mapped(function, item) for item in value])
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(_mapped(function, item) for item in value)
    if isinstance(value, Mapping):
        return {key: _mapped(function, item) for key, item in value.items()}
    return function(value)


def _copied(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf.copy(order="K")
    # A copy of a view would be contiguous, and so be another workload.
    if not isinstance(leaf, Tensor) or not leaf.is_contiguous():
        return leaf
    copy = Tensor(as_array(leaf), leaf.dtype)
    return Parameter(copy, leaf.name, leaf.requires_grad) if isinstance(leaf, Parameter) else copy


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and bool(value.is_floating_point())


def _arrays(value: Any, name: str) -> Arrays:
    return {path: as_array(leaf) for path, leaf in leaves(value, name)}


class _Call(nn.Cell):
    """MindSpore differentiates Cells and functions, but not a primitive or a `partial`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(auto_prefix=False)  # Which would rename the user's Parameters.
        self.function = function

    def construct(self, *args: Any) -> Any:
        return self.function(*args)


class CallableSide:
    """Makes a first call, and keeps its results. `call` then makes another."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], backward: bool) -> None:
        # A side may write to its arguments, and must change neither the user's nor its rivals'.
        self._function, self._args = function, _mapped(_copied, tuple(args))
        self.call: Callable[[], Any] = partial(function, *self._args)
        returned = self.call()
        machine.wait()
        self.results = _arrays(returned, "result")
        self.arguments = _arrays(self._args, "args")
        self.gradients: Arrays = {}
        self.weight_gradients: Arrays = {}
        if backward:
            self._differentiate(returned)

    def _differentiate(self, returned: Any) -> None:
        function, rng = self._function, np.random.default_rng(0)
        weights = dict(function.parameters_and_names()) if isinstance(function, nn.Cell) else {}
        weights = {name: weight for name, weight in weights.items() if weight.requires_grad}
        tensors = {i: arg for i, arg in enumerate(self._args) if isinstance(arg, Tensor)}
        if not any(_is_float(leaf) for _, leaf in leaves(returned, "")):
            raise ValueError("backward=True needs a float Tensor among the results")
        if not weights and not any(map(_is_float, tensors.values())):
            raise ValueError("backward=True needs a float Tensor argument, or a Cell with weights")

        # Random, because with ones the gradient of a softmax or a norm is zero.
        def gradient_of(output: Any) -> Any:
            if not _is_float(output):
                return output
            return Tensor(np.asarray(rng.standard_normal(output.shape), np.float32), output.dtype)

        with_gradients = Grad(get_all=True, get_by_list=True, sens_param=True, get_value=True)
        step = with_gradients(_Call(function), ParameterTuple(weights.values()))
        self.call = partial(step, *self._args, _mapped(gradient_of, returned))
        _, (of_tensors, of_weights) = self.call()
        machine.wait()
        for (i, tensor), gradient in zip(tensors.items(), of_tensors):
            if _is_float(tensor):
                self.gradients[f"the gradient of args[{i}]"] = as_array(gradient)
        for name, gradient in zip(weights, of_weights):
            self.weight_gradients[f"the gradient of {name}"] = as_array(gradient)
