"""A workload on MindSpore: with this package's ops, or with stock's fastest equivalents."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Callable, NamedTuple

import mindspore as ms
import numpy as np
from mindspore import Parameter, ParameterTuple, Tensor, nn

from mindspore_fused import ops
from mindspore_fused._runtime import explain, use_backend
from mindspore_fused._runtime.choice import Explanation
from mindspore_fused._runtime.private_apis import Grad
from mindspore_fused.benchmark import timing
from mindspore_fused.benchmark.workloads import Workload

_value_and_grads = Grad(get_all=True, sens_param=True, get_value=True)


class _Place(NamedTuple):
    of_tensor: int


def _arranged(workload: Workload, function: Callable[..., Any]) -> Callable[..., Any]:
    """Takes the workload's tensors, and calls `function` with all the arguments of its op."""
    places = {name: _Place(i) for i, name in enumerate(workload.shapes())}
    settings = {**workload.declared.settings(workload.shape), **workload.options}
    if "compute_dtype" in settings:  # The catalog knows dtypes by name.
        settings["compute_dtype"] = getattr(ms, workload.precision)
    if "key_lengths" in settings:  # And has no Tensors.
        settings["key_lengths"] = Tensor(settings["key_lengths"], ms.int32)
    settings |= {k: Tensor(v) for k, v in settings.items() if isinstance(v, np.ndarray)}
    bound = inspect.signature(getattr(ops, workload.op)).bind(**places, **settings)
    # By position, because a graph cannot make keywords of names that it reads from a list.
    bound.apply_defaults()
    keywords = {name: value for name, value in bound.kwargs.items() if name in settings}
    constants = tuple(None if isinstance(arg, _Place) else arg for arg in bound.args)
    order = tuple(
        arg.of_tensor if isinstance(arg, _Place) else len(places) + i
        for i, arg in enumerate(bound.args)
    )

    def call(*tensors: Any) -> Any:
        values = tensors + constants
        return function(*[values[i] for i in order], **keywords)

    return call


class _OneCall(nn.Cell):
    def __init__(self, function: Callable[..., Any], keeps_first: bool) -> None:
        super().__init__()
        self.function, self.keeps_first = function, keeps_first

    def construct(self, *args: Any) -> Any:
        result = self.function(*args)
        return result[0] if self.keeps_first and isinstance(result, tuple) else result


class _Calls(nn.Cell):
    """One call for each set of inputs, as a model makes several in one graph."""

    def __init__(self, op: nn.Cell, workload: Workload, calls: int, updated: Any) -> None:
        super().__init__()
        self.op, self.calls, self.updated = op, calls, updated
        self.is_update, self.takes_list = workload.forward.is_update, workload.forward.has_lists
        self.with_backward = workload.backward

    def construct(self, *tensors: Tensor) -> Any:
        results: tuple[Any, ...] = ()
        width = len(tensors) // self.calls
        for i in range(self.calls):
            args = tensors[i * width : (i + 1) * width]
            if self.is_update:
                self.op(*self.updated)
                results = ((self.updated[0][-1],),)
            elif self.with_backward:
                out, grads = _value_and_grads(self.op)(*args)
                results += ((out, *grads),)
            else:
                out = self.op(args) if self.takes_list else self.op(*args)
                results += ((out,) if isinstance(out, Tensor) else out,)
        return results


def _tensor(dtype: str, values: np.ndarray) -> Tensor:
    return Tensor(values.copy(), getattr(ms, dtype))


def _parameters(workload: Workload, lists: list[Any]) -> tuple[ParameterTuple, ...]:
    return tuple(
        ParameterTuple(
            [Parameter(_tensor(workload.dtype, t), f"p{i}.{j}") for j, t in enumerate(tensors)]
        )
        for i, tensors in enumerate(lists)
    )


def explanation(workload: Workload) -> Explanation:
    """What the workload would run on, under the backend choice of the moment."""
    inputs = workload.inputs(0)[: len(workload.shapes())]
    if workload.forward.has_lists:
        tensors: Any = _parameters(workload, inputs)
    else:
        tensors = [_tensor(workload.dtype, values) for values in inputs]
    explained = partial(explain, getattr(ops, workload.op))
    found: Explanation = _arranged(workload, explained)(*tensors)
    return found


class MindSporeSide:
    """`kind` is "stock", or a name for `use_backend`."""

    def __init__(self, kind: str, compiled: bool, workload: Workload, sets: list[Any]) -> None:
        self._policy = "auto" if kind == "stock" else kind
        self._mode = ms.GRAPH_MODE if compiled else ms.PYNATIVE_MODE
        self._calls = len(sets)
        has_lists, is_update = workload.forward.has_lists, workload.forward.is_update
        updated = _parameters(workload, sets[0]) if is_update else ()
        self._targets = updated[0] if is_update else ()
        self._args = [
            _tensor(workload.dtype, values)
            for inputs in ([] if is_update else sets)
            for values in (inputs[0] if has_lists else inputs)
        ]
        if kind == "stock":
            assert workload.declared.stock is not None
            function = workload.declared.stock(ms, **workload.options)
        else:
            function = _arranged(workload, getattr(ops, workload.op))
        self._cell: Any = _Calls(_OneCall(function, not has_lists), workload, self._calls, updated)

    @contextmanager
    def _selected(self) -> Iterator[None]:
        before = ms.get_context("mode")
        ms.set_context(mode=self._mode)
        try:
            with use_backend(self._policy):
                yield
        finally:
            ms.set_context(mode=before)

    def first_results(self) -> list[np.ndarray]:
        with self._selected():
            # Held, or the next side might get this memory, with the right values in it.
            self._first = self._cell(*self._args)
            results = [[t.asnumpy() for t in result] for result in self._first]
        return [a.astype(np.float32) for a in [t.asnumpy() for t in self._targets] or results[0]]

    def seconds_per_call(self, count: int) -> float:
        with self._selected():
            return timing.timer(partial(self._cell, *self._args))(count) / self._calls
