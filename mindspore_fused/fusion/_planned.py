"""The `construct` of a Cell that was read through the compiler."""

from __future__ import annotations

import warnings
from functools import cache
from typing import Any

import mindspore as ms
from mindspore import Tensor, nn

from mindspore_fused import ops
from mindspore_fused._runtime import PRECISION_FLAGS, TensorSpec, is_eager, staged, without_amp
from mindspore_fused.fusion._change import Change, Fused, graft, original_class, skips_dropout
from mindspore_fused.fusion._plans import Attention, Cover, Gelu, LayerNorm, Plan
from mindspore_fused.fusion.reading.calls import (
    ANY_RANK,
    TIED,
    Call,
    Operand,
    dtype_named,
    is_default,
    parameters_of,
)
from mindspore_fused.fusion.reading.recognise import Finding, recognise
from mindspore_fused.fusion.reading.settings import Settings
from mindspore_fused.nn._attention import say_once_that_attention_is_slow
from mindspore_fused.ops._precision import cast

_times, _times_transposed = ms.ops.MatMul(), ms.ops.MatMul(transpose_b=True)


class Reading:
    """No tuple, which MindSpore's compiler would look into."""

    def __init__(
        self, settings: Settings, covers: tuple[Cover, ...], defaults: dict[str, Any], question: Any
    ) -> None:
        self.settings, self.covers, self.question = settings, covers, question
        self.parameters = tuple(defaults)
        self.defaults = {
            k: v for k, v in defaults.items() if isinstance(v, (int, float, str, type(None)))
        }

    def cover_for(self, cell: nn.Cell, given: dict[str, Any]) -> Cover | str:
        """Or why there is none."""
        holders = self.settings.holders(cell)
        if holders is None:
            return "it has changed since it was fused. Call fuse again"
        for name in given.keys() & self.defaults.keys():
            if is_default(given[name], self.defaults[name]):
                del given[name]
        for cover in self.covers:
            if _admits(cover, given) and _is_in_mode(holders, cover.training):
                return cover
        return "fuse did not confirm a call like this one. Pass it as example_inputs"


def _is_in_mode(holders: list[Any], training: bool | None) -> bool:
    cells = (holder for holder in holders if isinstance(holder, nn.Cell))
    return training is None or all(cell.training == training for cell in cells)


def _admits(cover: Cover, given: dict[str, Any]) -> bool:
    if given.keys() != cover.call.keys():
        return False
    for name, wanted in cover.call.items():
        is_tensor = isinstance(given[name], (Tensor, TensorSpec, Operand))
        if not (
            is_tensor and wanted.admits(given[name])
            if isinstance(wanted, Operand)
            else is_default(given[name], wanted)
        ):
            return False
    if not isinstance(cover.plan, Attention):
        return True
    sizes = [zip(cover.call[name].shape, given[name].shape) for name in cover.plan.operands]
    tied = {size for pairs in sizes for wanted, size in pairs if wanted == TIED}
    return len(tied) <= 1 and _fit_together(cover.plan, given)


def _fit_together(plan: Attention, given: dict[str, Any]) -> bool:
    """The Cell's own code would broadcast where the op does not."""
    query, key, value, *mask = (given[name].shape for name in plan.operands)
    batch, along = (0, 1) if plan.layout == "BSHD" else (1, 0)
    scores = (query[batch], plan.heads, query[along], key[along])
    pairs = [(query[batch], key[batch]), *zip(key[:2], value[:2])]
    if plan.mask:
        if len(mask[0]) > 4 or mask[0] == (-2,):
            return False
        axes = plan.mask.axes or range(4 - len(mask[0]), 4)
        pairs += [(size, scores[axis]) for axis, size in zip(axes, mask[0]) if size != 1]
    return all(a == b or min(a, b) < 0 for a, b in pairs)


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
    reading = cell._fused_reading
    names = (*reading.parameters[: len(values) - len(keywords)], *keywords)
    given = dict(zip(names, values))
    cover = reading.cover_for(cell, given) if len(given) == len(values) else "of its arguments"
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
        plans = [cover.plan for cover in self._fused_reading.covers]
        return any(isinstance(plan, Attention) and plan.drops_weights for plan in plans)

    def construct(self: Any, *args: Any, **kwargs: Any) -> Any:
        values = args + tuple(kwargs.values())
        chosen = _choose(self, tuple(kwargs.keys()), values)
        if not chosen:
            return super(Planned, self).construct(*args, **kwargs)  # type: ignore[misc]  # noqa: UP008 (a graph's super() differs)
        op, places, dtype, plan = chosen
        x = values[places[0]]
        if op == "Gelu":
            return without_amp(_gelu, x, plan[0], dtype)
        if op == "LayerNorm":
            weight, bias = self._fused_part(plan[0]), self._fused_part(plan[1])
            return without_amp(_layer_norm, x, weight, bias, plan[2], dtype)
        weights = [(self._fused_part(p[0]), self._fused_part(p[3])) for p in plan[0]]
        out = without_amp(_attention, [values[i] for i in places], weights, plan, dtype)
        return self._fused_part(plan[-1])(out) if plan[-1] else out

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
            finding = recognise(self, *self._fused_reading.question)
            if finding.covers:
                vars(self).update(change_for(self, finding).attributes)
        return self


def _widened(x: Tensor, dtype: Any) -> Tensor:
    return x if x.dtype == dtype else cast(x, ms.float32)


def _gelu(x: Tensor, approximate: str, dtype: Any) -> Tensor:
    return cast(ops.gelu(_widened(x, dtype), approximate=approximate), dtype)


def _row(weight: Tensor | None) -> Tensor | None:
    return weight if weight is None or weight.ndim == 1 else weight.reshape(-1)


def _layer_norm(x: Tensor, weight: Any, bias: Any, eps: float, dtype: Any) -> Tensor:
    out = ops.layer_norm(_widened(x, dtype), x.shape[-1:], _row(weight), _row(bias), eps)
    return cast(out, dtype)


def _project(rows: Tensor, weights: tuple[Any, Any], projection: tuple[Any, ...]) -> Tensor:
    _, shape, is_out_by_in, _, product_dtype, sum_dtype = projection
    weight, bias = weights
    matrix = cast(weight if weight.shape == shape else weight.reshape(shape), product_dtype)
    product = (_times_transposed if is_out_by_in else _times)(cast(rows, product_dtype), matrix)
    return product if bias is None else cast(product, sum_dtype) + cast(_row(bias), sum_dtype)


def _bias(mask: Tensor, plan: tuple[Any, ...]) -> Tensor:
    axes, factor, offset, outer_factor, dtype = plan
    bias = cast(mask, dtype)
    for axis in range(4 if axes else 0):
        bias = bias if axis in axes else bias.expand_dims(axis)
    bias = bias if factor == 1 else bias * factor
    bias = bias if offset == 0 else bias + offset
    return bias if outer_factor == 1 else bias * outer_factor


def _attention(
    inputs: list[Tensor], weights: list[Any], plan: tuple[Any, ...], dtype: Any
) -> Tensor:
    projections, heads, layout, scale, inner_dtype, mask, _, _ = plan
    split = []
    for i in range(3):
        x = inputs[i]
        rows = _project(x.reshape(-1, x.shape[2]), weights[i], projections[i])
        shape = (x.shape[0], x.shape[1], heads, rows.shape[1] // heads)
        split.append(cast(rows, inner_dtype).reshape(shape))
    q, k, v = split
    bias = _bias(inputs[3], mask) if mask else None
    out = ops.attention(q, k, v, None, bias, scale=scale, layout=layout)
    rows = out.reshape(-1, heads * q.shape[3])
    if len(projections) > 3:
        rows = _project(rows, weights[3], projections[3])
    return cast(rows, dtype).reshape(q.shape[0], q.shape[1], rows.shape[1])


_NAMES = {Gelu: "GELU", LayerNorm: "LayerNorm", Attention: "attention"}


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
    assert finding.settings
    reading = Reading(finding.settings, covers, parameters_of(cell) or {}, finding.question)
    return Change(description, graft(Planned, cell), {"_fused_reading": reading})


def is_current(cell: Any, examples: list[Call]) -> bool:
    """Whether reading a fused Cell again would add nothing."""
    reading = cell._fused_reading
    is_covered = all(any(_admits(c, call) for c in reading.covers) for call in examples)
    return is_covered and reading.settings.holders(cell) is not None
