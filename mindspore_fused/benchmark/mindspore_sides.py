"""A workload on MindSpore: with this package's ops, or with stock's fastest equivalents."""

from __future__ import annotations

import time
from functools import partial
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, ParameterTuple, Tensor, nn, ops
from mindspore.ops.composite.base import _Grad

import mindspore_fused as msf
from mindspore_fused.benchmark import workloads as w

_for_each = ops.HyperMap()
# `ms.vjp` would run the forward pass twice, and GradOperation would let a graph drop it.
_value_and_grads = _Grad(get_all=True, sens_param=True, get_value=True)
_layer_norm, _momentum = ops.LayerNorm(-1, -1, 1e-5), ops.ApplyMomentum()
_times, _times_transposed = ops.BatchMatMul(), ops.BatchMatMul(transpose_b=True)


def _average_one(shadow: Parameter, param: Tensor) -> Tensor:
    return ops.assign(shadow, shadow * w.DECAY + param * (1 - w.DECAY))


def _step_one(weight: Parameter, grad: Tensor, velocity: Parameter) -> Tensor:
    return _momentum(weight, velocity, w.RATE, grad, w.MOMENTUM)


class Stock(nn.Cell):
    def __init__(self, workload: w.Workload) -> None:
        super().__init__()
        self.op = workload.op
        self.approximate = workload.options.get("approximate", "none")
        self.causal = workload.options.get("causal", False)
        self.layout = workload.options.get("layout", "BHSD")

    def construct(self, *args: Any) -> Any:
        if self.op == "ema_update":
            return _for_each(_average_one, *args)
        if self.op == "lars_update":  # Stock's LARS has no CPU kernel: this is Momentum alone.
            return _for_each(_step_one, *args)
        if self.op == "clip_by_global_norm":
            return ops.clip_by_global_norm(*args)
        if self.op == "layer_norm":
            return _layer_norm(*args)[0]
        if self.op == "residual_layer_norm":
            return _layer_norm(args[0] + args[1], *args[2:])[0]
        if self.op == "attention":
            q, k, v = args
            scores = _times_transposed(q * q.shape[-1] ** -0.5, k)
            if self.causal:
                scores = scores + ops.triu(ops.full(scores.shape[-2:], -1e4, dtype=q.dtype), 1)
            return _times(ops.softmax(scores, -1), v)
        x = args[0] + args[1] if self.op == "bias_gelu" else args[0]
        return ops.gelu(x, approximate=self.approximate)


class Fused(Stock):
    def construct(self, *args: Any) -> Any:
        if self.op == "ema_update":
            return msf.ops.ema_update(args[0], args[1], w.DECAY)
        if self.op == "lars_update":
            return msf.ops.lars_update(
                args[0],
                args[1],
                args[2],
                w.RATE,
                momentum=w.MOMENTUM,
                weight_decay=w.WEIGHT_DECAY,
                coefficient=w.COEFFICIENT,
            )
        if self.op == "clip_by_global_norm":
            return msf.ops.clip_by_global_norm(*args)
        if self.op == "layer_norm":
            return msf.ops.layer_norm(args[0], args[1].shape, args[1], args[2])
        if self.op == "residual_layer_norm":
            return msf.ops.residual_layer_norm(*args)[0]
        if self.op == "attention":
            q, k, v = args
            return msf.ops.attention(q, k, v, causal=self.causal, layout=self.layout)
        if self.op == "bias_gelu":
            return msf.ops.bias_gelu(args[0], args[1], approximate=self.approximate)
        return msf.ops.gelu(args[0], approximate=self.approximate)


class _Calls(nn.Cell):
    """One call for each set of inputs, as a model makes several in one graph."""

    def __init__(self, op: nn.Cell, workload: w.Workload, calls: int, lists: Any) -> None:
        super().__init__()
        self.op, self.calls, self.lists = op, calls, lists
        self.is_update, self.with_backward = workload.is_update, workload.backward

    def construct(self, *tensors: Tensor) -> Any:
        results: tuple[Any, ...] = ()
        width = len(tensors) // self.calls
        for i in range(self.calls):
            args = tensors[i * width : (i + 1) * width]
            if self.is_update:
                self.op(*self.lists)
                results = ((self.lists[0][-1],),)
            elif self.with_backward:
                out, grads = _value_and_grads(self.op)(*args)
                results += ((out, *grads),)
            else:
                results += (self.op(args) if self.lists else (self.op(*args),),)
        return results


class MindSporeSide:
    """`kind` is "stock", or a name for `use_backend`."""

    def __init__(self, kind: str, compiled: bool, workload: w.Workload, sets: list[Any]) -> None:
        convert = partial(_tensor, getattr(ms, workload.dtype))
        self._policy = "auto" if kind == "stock" else kind
        self._mode = ms.GRAPH_MODE if compiled else ms.PYNATIVE_MODE
        self._calls = len(sets)
        self._targets: tuple[Parameter, ...] = ()
        lists: Any = workload.op in w.LIST_OPS
        if workload.is_update:
            lists = tuple(
                ParameterTuple([Parameter(convert(t), f"p{i}.{j}") for j, t in enumerate(tensors)])
                for i, tensors in enumerate(sets[0])
            )
            self._targets, sets = lists[0], []
        self._args = [convert(t) for inputs in sets for t in (inputs[0] if lists else inputs)]
        op = Stock(workload) if kind == "stock" else Fused(workload)
        self._cell = _Calls(op, workload, self._calls, lists)

    def _run(self) -> tuple[float, list[np.ndarray]]:
        before = ms.get_context("mode")
        ms.set_context(mode=self._mode)
        try:
            with msf.use_backend(self._policy):
                start = time.perf_counter()
                arrays = [[t.asnumpy() for t in result] for result in self._cell(*self._args)]
                return time.perf_counter() - start, arrays[0]
        finally:
            ms.set_context(mode=before)

    def first_results(self) -> list[np.ndarray]:
        arrays = self._run()[1]
        return [a.astype(np.float32) for a in [t.asnumpy() for t in self._targets] or arrays]

    def seconds_per_call(self) -> float:
        return self._run()[0] / self._calls


def _tensor(dtype: Any, values: np.ndarray) -> Tensor:
    return Tensor(values.copy(), dtype)
