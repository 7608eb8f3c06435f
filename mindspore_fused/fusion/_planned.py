"""The `construct` of a Cell that was read through the compiler."""

from __future__ import annotations

import warnings
from functools import cache
from typing import Any

from mindspore import nn

from mindspore_fused._runtime import PRECISION_FLAGS, is_eager, staged, without_amp
from mindspore_fused.fusion import _run_plans
from mindspore_fused.fusion._change import Change, Fused, graft, original_class, skips_dropout
from mindspore_fused.fusion._guard import Guard
from mindspore_fused.fusion._plans import Attention, CrossEntropy, Gelu, LayerNorm, Plan, RmsNorm
from mindspore_fused.fusion.reading.calls import (
    ANY_RANK,
    dtype_named,
)
from mindspore_fused.fusion.reading.recognise import Finding, recognise
from mindspore_fused.nn._attention import say_once_that_attention_is_slow
from mindspore_fused.nn._dense import compute_dtype_of


@cache
def _say_once(class_name: str, cause: str) -> None:
    warnings.warn(f"{class_name} runs its original code, because {cause}", stacklevel=2)


def _constant(value: Any) -> Any:
    """A graph takes plain tuples, and dtypes in place of their names."""
    if not isinstance(value, tuple):
        return value
    fields = getattr(value, "_fields", [""] * len(value))
    return tuple(
        dtype_named(v) if f.endswith("dtype") else _constant(v) for f, v in zip(fields, value)
    )


@cache
def _as_constant(plan: Plan) -> tuple[Any, ...]:
    return _constant(plan)[1:]


@staged
def _choose(cell: Any, keywords: tuple[str, ...], values: tuple[Any, ...]) -> tuple[Any, ...]:
    """The op's name, where its operands are among `values`, the result's dtype and the plan."""
    names = cell._fused_guard.names(len(values), keywords)
    cover = cell._fused_guard.cover_for(cell, names, values)
    if isinstance(cover, str):
        _say_once(original_class(cell).__name__, cover)
        return ()
    plan = cover.plan
    if isinstance(plan, Attention) and plan.drops_weights and not skips_dropout(cell):
        say_once_that_attention_is_slow("dropout")
        return ()
    dtype = dtype_named(cover.eager_dtype if is_eager() else cover.compiled_dtype)
    return type(plan).__name__, tuple(map(names.index, plan.operands)), dtype, _as_constant(plan)


class Planned(Fused):
    def _fused_drops(self: Any) -> bool:
        plans = [cover.plan for cover in self._fused_guard.finding.covers]
        return any(isinstance(plan, Attention) and plan.drops_weights for plan in plans)

    def _fused_is_attention(self: Any) -> bool:
        return isinstance(self._fused_guard.finding.covers[0].plan, Attention)

    def construct(self: Any, *args: Any, **kwargs: Any) -> Any:
        values = args + tuple(kwargs.values())
        chosen = _choose(self, tuple(kwargs.keys()), values)
        if not chosen:
            # In a graph a bare `super()` would start from the Cell's own class.
            return super(Planned, self).construct(*args, **kwargs)  # type: ignore[misc]  # noqa: UP008
        op, places, dtype, plan = chosen
        x = values[places[0]]
        if op == "Gelu":
            return without_amp(_run_plans.gelu, x, plan[0], dtype)
        if op == "LayerNorm":
            weight, bias = self._fused_part(plan[0]), self._fused_part(plan[1])
            return without_amp(_run_plans.layer_norm, x, weight, bias, plan[2], dtype)
        if op == "RmsNorm":
            return without_amp(_run_plans.rms_norm, x, self._fused_part(plan[0]), plan[1], dtype)
        if op == "CrossEntropy":
            return without_amp(_run_plans.cross_entropy, x, values[places[1]], plan, dtype)
        projections, output_dropout = plan[0], plan[-1]
        weights = [(self._fused_part(p[0]), self._fused_part(p[3])) for p in projections]
        operands, narrow = [values[i] for i in places], compute_dtype_of(self)
        out = without_amp(_run_plans.attention, operands, weights, plan, dtype, narrow)
        return self._fused_part(output_dropout)(out) if output_dropout else out

    def _fused_part(self: Any, path: tuple[Any, ...]) -> Any:
        if not path:
            return None
        part = getattr(self, path[0])
        for key in path[1:]:
            part = part[key] if isinstance(key, int) else getattr(part, key)
        return part

    # to_float() arrives here, and amp with it.
    def add_flags_recursive(self: Any, **flags: Any) -> Any:
        super().add_flags_recursive(**flags)  # type: ignore[misc]
        if flags.keys() & PRECISION_FLAGS:
            finding = recognise(self, *self._fused_guard.finding.question)
            if finding.covers:
                vars(self).update(change_for(self, finding).attributes)
        return self


_NAMES = {
    Gelu: "GELU",
    LayerNorm: "LayerNorm",
    RmsNorm: "RMSNorm",
    CrossEntropy: "cross-entropy",
    Attention: "attention",
}


def change_for(cell: nn.Cell, finding: Finding) -> Change:
    covers = finding.covers
    plan = covers[0].plan
    shapes = dict.fromkeys(cover.call[plan.operands[0]] for cover in covers)
    limits = list(dict.fromkeys(str(x) for x in shapes if x.shape[0] != ANY_RANK))
    description = f"{_NAMES[type(plan)]}, from small ops"
    if limits:
        description += f", for inputs of shape {' or '.join(limits)}"
    if all(cover.training is False for cover in covers):
        description += ", outside training"
    return Change(description, graft(Planned, cell), {"_fused_guard": Guard(cell, finding)})
