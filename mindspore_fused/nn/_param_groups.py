"""A stock optimizer's settings by group, in a form that can change under a compiled step."""

from __future__ import annotations

import math
import warnings
from collections import Counter, UserDict
from collections.abc import Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from mindspore_fused.nn._scalars import as_setting, is_on_host, read
from mindspore_fused.nn._state import as_typed, recall, state, write
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._numbers import as_number

_SETTINGS = ("lr", "weight_decay", "momentum")


@ms.jit_class
class Rates:
    """One learning rate, or one per tensor. Unlike stock, it evaluates a group's only once."""

    def __init__(self, rates: Sequence[Any], is_dynamic: bool) -> None:
        distinct = {id(rate): rate for rate in rates}
        places = {key: place for place, key in enumerate(distinct)}
        self.distinct, self.is_dynamic = tuple(distinct.values()), is_dynamic
        self.index = Tensor([places[id(rate)] for rate in rates], ms.int32)

    @staticmethod
    def of(optimizer: nn.Optimizer) -> Rates:
        given = optimizer.learning_rate
        return Rates(list(given) if optimizer.is_group_lr else [given], optimizer.dynamic_lr)

    def at(self, step: Tensor) -> Tensor:
        rates = _at_step(self.distinct, step) if self.is_dynamic else self.distinct
        if len(rates) == 1:
            return rates[0]
        if is_on_host():
            return as_setting(np.array([read(rate) for rate in rates])[self.index.asnumpy()])
        return ops.gather(ops.stack(rates), self.index, 0)


def _at_step(schedules: tuple[nn.Cell, ...], step: Tensor) -> tuple[Tensor, ...]:
    """By halves: a graph recurses for each turn of a loop, and each tensor may have a schedule."""
    if len(schedules) == 1:
        return (schedules[0](step).reshape(()),)
    half = len(schedules) // 2
    return _at_step(schedules[:half], step) + _at_step(schedules[half:], step)


@ms.jit_class
class WeightDecay:
    """One decay per tensor. Stock keeps constants, multiplied by the loss scale."""

    def __init__(self, optimizer: nn.Optimizer) -> None:
        count, scale = len(optimizer.parameters), optimizer.loss_scale
        given = optimizer.weight_decay if optimizer.is_group else [optimizer.weight_decay] * count
        self.is_dynamic = np.array([isinstance(decay, nn.Cell) for decay in given])
        # Without groups, stock exempts tensors by name.
        self.applies = (
            np.ones(count, bool) if optimizer.is_group else np.array(optimizer.decay_flags)
        )
        fixed = [0 if isinstance(decay, nn.Cell) else float(decay) / scale for decay in given]
        name = f"fused_weight_decay.{optimizer.parameters[0].name}"
        self.fixed = state(name, np.multiply(fixed, self.applies, dtype=np.float32))
        self.schedules = tuple({id(d): d for d in given if isinstance(d, nn.Cell)}.values())
        self.shares = tuple(
            Tensor([decay is schedule for decay in given] * self.applies / scale, ms.float32)
            for schedule in self.schedules
        )

    def at(self, step: Tensor) -> Tensor:
        decay = self.fixed
        for i in range(len(self.schedules)):
            # On a GPU an eager `+` waits for the stream.
            decay = ops.add(decay, self.schedules[i](step) * self.shares[i])
        return decay


class _Setting:
    """A Parameter, or some elements of a state."""

    def __init__(self, parameter: Parameter, where: Any = ...) -> None:
        self.parameter, self.where = parameter, where
        self.last_set = (math.inf, 0.0)  # The place of the group that set it, and the value.

    def get(self) -> float:
        return as_typed(self.parameter.asnumpy()[self.where].max(initial=0))

    def set(self, value: float) -> None:
        is_whole = self.where is ...
        values = value if is_whole else np.where(self.where, value, recall(self.parameter))
        write(self.parameter, values)


class ParamGroup(UserDict):
    """A dict whose "lr", "weight_decay" and "momentum" are the optimizer's own values.

    It lacks those that follow a schedule of MindSpore's.
    """

    def __init__(self, params: list[Parameter], settings: dict[str, _Setting], place: int) -> None:
        super().__init__()
        self._place = place
        self.data.update(params=params, **settings)
        self._built_with = {key: self[key] for key in settings}  # For a schedule that resumes.
        self.shared: set[str] = set()  # Settings that are one value for several groups.

    def __getitem__(self, key: str) -> Any:
        if key in _SETTINGS and key not in self.data:
            raise KeyError(f"{key} cannot be read: it follows a schedule, or there is none")
        value = self.data[key]
        return value.get() if isinstance(value, _Setting) else value

    def is_setting(self, key: str) -> bool:
        return isinstance(self.data.get(key), _Setting)

    def __setitem__(self, key: str, value: Any) -> None:
        setting, _, suffix = key.rpartition("_")
        if key in _SETTINGS:
            if key not in self.data:
                raise ValueError(f"{key} cannot be set: it follows a schedule, or there is none")
            self._set(key, check.number(key, as_number(value)))
        elif key in ("betas", "eps"):
            warnings.warn(f"setting {key} has no effect: pass it to the optimizer", stacklevel=2)
            self.data[key] = value
        elif setting in self.shared and suffix in ("init", "base", "final"):
            raise ValueError(f"{key} cannot be set for one group: it shares {setting} with another")
        else:
            self.data[key] = value

    def _set(self, key: str, value: float) -> None:
        setting = self.data[key]
        place, before = setting.last_set
        # One loop over the groups gives two values, as `group["lr"] *= 0.1` does.
        if place < self._place and value != before:
            warnings.warn(
                f"groups {place} and {self._place} share one {key}, so {value} replaces {before} "
                'for both. Set it once, or give each group an "lr" when you build the optimizer',
                stacklevel=3,
            )
        setting.set(value)
        setting.last_set = self._place, value


def _rate_of(optimizer: nn.Optimizer, index: int) -> Any:
    rate = optimizer.learning_rate[index] if optimizer.is_group_lr else optimizer.learning_rate
    inner = getattr(rate, "learning_rate", None)  # Beside a schedule, stock wraps a constant.
    return inner if isinstance(inner, Parameter) and inner.ndim == 0 else rate


def _members(optimizer: nn.Optimizer) -> list[list[Parameter]]:
    if not optimizer.is_group:
        return [list(optimizer.parameters)]
    given = getattr(optimizer, "init_params", {}).get("params")
    if isinstance(given, (list, tuple)):
        return [list(group["params"]) for group in given if "params" in group]
    # Some optimizers do not record their groups. Tensors with the same settings then form one.
    alike: dict[tuple[int, Any], list[Parameter]] = {}
    for p, rate, decay in zip(
        optimizer.parameters, optimizer.group_lr, optimizer.group_weight_decay
    ):
        alike.setdefault((id(rate), decay), []).append(p)
    return list(alike.values())


def param_groups(optimizer: nn.Optimizer, decay: WeightDecay) -> list[ParamGroup]:
    groups: list[ParamGroup] = []
    of_parameter: dict[int, _Setting] = {}
    for params in _members(optimizer):
        ids = set(map(id, params))
        is_member = np.array([id(p) in ids for p in optimizer.parameters])
        found = {
            "lr": _rate_of(optimizer, int(is_member.argmax())),
            "momentum": getattr(optimizer, "momentum", None),
        }
        settings = {
            key: of_parameter.setdefault(id(p), _Setting(p))
            for key, p in found.items()
            if isinstance(p, Parameter)
        }
        if not decay.is_dynamic[is_member].any():
            settings["weight_decay"] = _Setting(decay.fixed, is_member & decay.applies)
        groups.append(ParamGroup(params, settings, len(groups)))
    for key in ("lr", "momentum"):
        holders = [(g, g.data[key].parameter) for g in groups if key in g]
        uses = Counter(id(parameter) for _, parameter in holders)
        for group, parameter in holders:
            if uses[id(parameter)] > 1:
                group.shared.add(key)
    return groups
