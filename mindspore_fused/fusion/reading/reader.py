"""Reads one Cell's graphs, and runs it on probes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any, Callable

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn

from mindspore_fused._probes import relative_error
from mindspore_fused._runtime import aside, without_amp
from mindspore_fused.fusion._plans import Plan
from mindspore_fused.fusion.reading.calls import Call, Operand, dtype_name, placeholders
from mindspore_fused.fusion.reading.graph import FLOATS, Graph, Unreadable, read
from mindspore_fused.fusion.reading.settings import Survey
from mindspore_fused.fusion.reading.stand_in import StandIn
from mindspore_fused.fusion.reading.views import Mismatch

_TOLERANCES = {"float32": 5e-5, "float16": 2e-2, "bfloat16": 1e-1}
_MOST_PROBE_WORK = 10**10  # Multiplications.
_SHAPE_CALLS = {"shape", "size", "numel", "ndim", "dim", "rank", "tensorshape", "dynshape"}
# At dynamic shapes the compiler gives these a value all the same, and so hides a branch.
_FOLDED_CALLS = {"nbytes", "strides", "stride", "constexpr"}


class Reader:
    def __init__(self, cell: nn.Cell, survey: Survey, defaults: Mapping[str, Any]) -> None:
        self._cell, self._survey, self._defaults = cell, survey, defaults
        self._stand_in = cache(lambda **options: StandIn(cell, **options))
        self._graphs: dict[str, Graph | Unreadable] = {}
        self.asks_if_training = "training" in survey.names
        parts = [part for _, part in cell.cells_and_names()]
        self.is_under_to_float = any(part.mixed_precision_type for part in parts)

    def graph(self, call: Call, *, training: bool = False, widened: bool = False) -> Graph:
        widened = widened and not self._is_wide
        key = repr((call, training, widened))
        if key not in self._graphs:
            stand_in = self._stand_in(training=training, widened=widened)
            try:
                with aside(eagerly=False):
                    self._graphs[key] = read(stand_in, placeholders(call, self._defaults))
            except Unreadable as error:
                self._graphs[key] = error
        graph = self._graphs[key]
        if isinstance(graph, Unreadable):
            raise graph
        return graph

    @cached_property
    def _is_wide(self) -> bool:
        is_float32 = all(p.dtype == ms.float32 for p in self._cell.get_parameters())
        return is_float32 and not self.is_under_to_float

    def pure_graph(self, call: Call, **options: bool) -> Graph:
        graph = self.graph(call, **options)
        if graph.has_effect:
            raise Mismatch("it has a side effect")
        if graph.has_branches:
            raise Mismatch("it branches on the values of a Tensor")
        return graph

    def takes_one_path(self, pattern: Call) -> bool:
        """Whether no free size decides what it does. No number of probes could show that."""
        calls, own_code = self._survey.calls, self._survey.own_code
        if "squeeze" in calls:  # It may take any axis of size 1.
            return False
        if not any(code.branches for code in own_code):
            return True
        if calls & _FOLDED_CALLS or any(code.measures for code in own_code):
            return False
        if not calls & _SHAPE_CALLS:
            return True
        try:
            return not self.graph(pattern).has_branches
        except Unreadable:
            return False

    @cached_property
    def _random(self) -> StandIn:
        return StandIn(self._cell, rng=np.random.default_rng(0))

    def confirm(
        self,
        call: Call,
        plan: Plan,
        meaning: Callable[..., Any],
        scales: Sequence[float] = (1, 1e-3, 30),
    ) -> str:
        """Runs the Cell's own code eagerly, beside the plan in float64. Returns the result's dtype.

        The weights are random, since fresh ones, all 1 or 0, would hide most mistakes.
        """
        graph = self.graph(call)
        products = graph.find("MatMul")
        work = sum(math.prod(node.shape) * node.inputs[0].shape[-1] for node in products)
        if (
            work > _MOST_PROBE_WORK or graph.coarsest == "bfloat16"
        ):  # Many of its ops have no kernel.
            return graph.output.dtype
        rng = np.random.default_rng(1)
        weights = {path: _exact(weight) for path, weight in self._random.weights.items()}
        for scale in (1,) if products or graph.coarsest != "float32" else scales:
            given = {name: _drawn(value, scale, rng) for name, value in call.items()}
            arrays = {name: _exact(given[name]) for name in plan.operands}
            try:
                with aside(eagerly=True):
                    result = without_amp(partial(self._random.cell, **given))
                    got = _exact(result)
            except Exception as error:  # Whatever the Cell's code raises.
                raise Mismatch(f"it fails on a probe, with a {type(error).__name__}") from None
            if any((_exact(given[name]) != array).any() for name, array in arrays.items()):
                raise Mismatch("it has a side effect")  # Whether `x -= y` has one may vary by mode.
            want = meaning(plan, arrays, weights)
            if (
                got.shape != want.shape
                or not relative_error(got, want) < _TOLERANCES[graph.coarsest]
            ):
                raise Mismatch("it gives other values on probes than its graph")
        return dtype_name(result.dtype)


def _drawn(value: Any, scale: float, rng: np.random.Generator) -> Any:
    if not isinstance(value, Operand):
        return value
    if value.dtype not in FLOATS:
        return Tensor(rng.random(value.shape) < 0.7).astype(value.ms_dtype)
    return Tensor(rng.normal(0.3, 1, value.shape) * scale, value.ms_dtype)


def _exact(tensor: Tensor) -> np.ndarray:
    return np.asarray(tensor.asnumpy()).astype(np.float64)
