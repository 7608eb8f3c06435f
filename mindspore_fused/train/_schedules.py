"""Schedules that set a value at each step: a linear warm-up, a flat part, then half a cosine."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, Callable

import mindspore as ms
from mindspore import Parameter, Tensor

from mindspore_fused.nn._dict_groups import DictGroup
from mindspore_fused.nn._param_groups import ParamGroup
from mindspore_fused.nn._state import as_typed, write
from mindspore_fused.ops import _checks as check

_OUR_GROUPS = (ParamGroup, DictGroup)


@dataclass(frozen=True)
class _Curve:
    warmup: int
    flat: int
    total: int
    init: float
    base: float
    final: float

    def at(self, step: int) -> float:
        start = self.warmup + self.flat
        if step >= self.total:
            return self.final
        if step < self.warmup:
            return self.init + (self.base - self.init) * step / max(self.warmup - 1, 1)
        if step <= start:
            return self.base
        remaining = (1 + math.cos(math.pi * (step - start) / (self.total - start))) / 2
        return self.final + (self.base - self.final) * remaining


def _curve(warmup: int, flat: int, total: int, init: Any, base: Any, final: Any) -> _Curve:
    least = check.count("warmup_iters", warmup, 0) + check.count("flat_iters", flat, 0)
    check.count("total_iters", total, least)
    values = {"init_value": init, "base_value": base, "final_value": final}
    checked = [
        check.number(name, base if v is None else v, -math.inf) for name, v in values.items()
    ]
    return _Curve(warmup, flat, total, *checked)


def _default_base(
    key: str, held: Any, built_with: Any, step: int, curve: Callable[[float], _Curve]
) -> Any:
    """The current value, unless a checkpoint has put this schedule's own value at `step` there."""
    current, can_be_loaded = _number(held), built_with is not None or isinstance(held, Parameter)
    first = _number(built_with)
    if check.count("step_init", step, -1) < 0 or not can_be_loaded or _is_near(current, first):
        return current
    if isinstance(first, Real) and _is_near(current, curve(float(first)).at(step)):
        return first
    warnings.warn(
        f"the schedule resumes with {key}'s current value, {current}, as its base. If that came "
        "from a checkpoint, the schedule has moved it already: pass base_value",
        stacklevel=3,
    )
    return current


def _is_near(value: Any, other: Any) -> bool:
    """To within float32's rounding."""
    return isinstance(other, Real) and math.isclose(value, other, rel_tol=2e-7)


def _built_with(owner: Any, key: str) -> Any:
    """What the constructor was given for `key`, where the owner keeps that."""
    for record in ("_built_with", "defaults", "init_params"):  # Ours, and MindSpore's two.
        if isinstance(given := getattr(owner, record, None), dict) and key in given:
            return given[key]
    return None


def _number(held: Any) -> Any:
    if isinstance(held, (tuple, list)):
        return _number(held[0])
    if not isinstance(held, Tensor):
        return held
    value = held.asnumpy().item()
    return value if held.dtype == ms.float64 else as_typed(value)


def _updated(held: Any, value: float) -> Any:
    """What replaces `held`. A Parameter changes in place, where compiled code sees it."""
    if isinstance(held, (tuple, list)):
        return type(held)([_updated(held[0], value), *held[1:]])
    if isinstance(held, Parameter):
        write(held, value)
        return held
    return Tensor(value, held.dtype) if isinstance(held, Tensor) else value


class _Scheduler:
    def __init__(self, curves: list[_Curve], step_init: int) -> None:
        self._curves = curves
        self.iter = check.count("step_init", step_init, -1)

    def __getitem__(self, step: int) -> list[float]:
        """The values at `step`, one per group."""
        return [curve.at(check.count("step", step, 0)) for curve in self._curves]

    __iter__ = None  # Every step has a value, so a loop over them would never end.


class PlainCosineScheduler(_Scheduler):
    """Sets the attribute `key` of the object `klass` at each `step()`.

    `base_value` defaults to the attribute's value, and the other two to `base_value`. `overwrite`
    changes nothing here: there are no groups for it to overrule.
    """

    def __init__(
        self,
        klass: Any,
        key: str,
        warmup_iters: int,
        total_iters: int,
        overwrite: bool = False,
        init_value: float | None = None,
        base_value: float | None = None,
        final_value: float | None = None,
        step_init: int = -1,
    ) -> None:
        if not hasattr(klass, key):
            raise ValueError(f"key {key!r} is no attribute of {type(klass).__name__}")
        curve = partial(_curve, warmup_iters, 0, total_iters, init_value, final=final_value)
        if base_value is None:
            held, built_with = getattr(klass, key), _built_with(klass, key)
            base_value = _default_base(key, held, built_with, step_init, curve)
        super().__init__([curve(base_value)], step_init)
        self.klass, self.key = klass, key

    def step(self) -> None:
        setattr(
            self.klass, self.key, _updated(getattr(self.klass, self.key), self[self.iter + 1][0])
        )
        self.iter += 1


class CosineScheduler(_Scheduler):
    """Sets `key` in each of the optimizer's `param_groups` at each `step()`.

    A group's own `<key>_init`, `<key>_base` and `<key>_final` win over the arguments, except that
    `overwrite` forces `final_value`. Of a tuple such as betas, it sets the first item.
    """

    def __init__(
        self,
        optimizer: Any,
        warmup_iters: int,
        total_iters: int,
        key: str,
        overwrite: bool = False,
        init_value: float | None = None,
        base_value: float | None = None,
        final_value: float | None = None,
        flat_iters: int = 0,
        step_init: int = -1,
    ) -> None:
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(
                f"optimizer must have param_groups, and {type(optimizer).__name__} has none. Wrap "
                "it: mindspore_fused.nn.FusedOptimizer(optimizer)"
            )
        if overwrite and final_value is None:
            raise ValueError("overwrite needs a final_value")
        curves = []
        for i, group in enumerate(optimizer.param_groups):
            if key not in group:
                raise ValueError(f"key {key!r} is not in group {i}, or follows a schedule there")
            init, base = group.get(f"{key}_init", init_value), group.get(f"{key}_base", base_value)
            final = final_value if overwrite else group.get(f"{key}_final", final_value)
            curve = partial(_curve, warmup_iters, flat_iters, total_iters, init, final=final)
            if base is None:
                built_with = _built_with(
                    group if isinstance(group, _OUR_GROUPS) else optimizer, key
                )
                base = _default_base(key, group[key], built_with, step_init, curve)
            curves.append(curve(base))
        super().__init__(curves, step_init)
        self.optimizer, self.key = optimizer, key

    def step(self) -> None:
        for group, value in zip(self.optimizer.param_groups, self[self.iter + 1]):
            # To read a setting would wait for the device.
            is_setting = isinstance(group, _OUR_GROUPS) and group.is_setting(self.key)
            group[self.key] = value if is_setting else _updated(group[self.key], value)
        self.iter += 1

    def get(self) -> list[float]:
        """The value that each group holds now."""
        return [_number(group[self.key]) for group in self.optimizer.param_groups]
