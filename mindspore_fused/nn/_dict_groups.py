"""The groups of `mint.optim` and `experimental.optim`: dicts, which may change at any time."""

from __future__ import annotations

from collections import UserDict
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn

from mindspore_fused.nn._param_groups import Rates
from mindspore_fused.nn._state import as_typed, state, write, write_all
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._copy import copy_into
from mindspore_fused.ops._numbers import as_number


def refuse_options(optimizer: nn.Cell, **options: Any) -> None:
    for name, is_on in options.items():
        if is_on:
            raise ValueError(f"FusedOptimizer does not cover {type(optimizer).__name__}'s {name}")


@ms.jit_class
class DictSettings:
    """The dicts' numbers as Parameters, with a value for each tensor, which a graph can follow."""

    def __init__(self, optimizer: nn.Cell) -> None:
        self._optimizer = optimizer
        self._seen: list[tuple[float, ...]] = [()] * len(optimizer.param_groups)
        self._sizes = [len(group["params"]) for group in optimizer.param_groups]
        self.own_rates = tuple(lr for lr, n in zip(optimizer.lrs, self._sizes) for _ in range(n))
        self.rates = Rates(self.own_rates, is_dynamic=False)
        first, zeros = optimizer.parameters[0].name, np.zeros(sum(self._sizes), np.float32)
        names = ("decay", "epsilon", "rate1", "rate2")
        self._all = [state(f"fused_{name}.{first}", zeros) for name in names]
        self.decay, self.epsilon, self.rate1, self.rate2 = self._all
        self.refresh()

    def refresh(self, only: int | None = None) -> None:
        """Takes in all the groups, or only one."""
        groups = self._optimizer.param_groups
        if len(groups) != len(self._sizes):
            raise RuntimeError("a group was added or removed: build the optimizer with all of them")
        given = self._seen.copy()
        for i in range(len(groups)) if only is None else (only,):
            group = groups[i]
            refuse_options(self._optimizer, amsgrad=group["amsgrad"], maximize=group["maximize"])
            given[i] = _checked(group["weight_decay"], group["eps"], *group["betas"])
            _take_rate(self._optimizer.lrs[i], group["lr"])
        if given != self._seen:
            decay, epsilon, *betas = np.repeat(given, self._sizes, axis=0).T
            write_all(self._all, [decay, epsilon, *np.subtract(1, betas)])
            self._seen = given


def _take_rate(own: Parameter, given: Any) -> None:
    """A group starts with the optimizer's own Parameter, and may be given anything else."""
    if not isinstance(given, Tensor):
        write(own, check.number("lr", given))
    elif given is not own:
        copy_into((own,), (given.reshape(()),))


def _checked(weight_decay: Any, eps: Any, *betas: Any) -> tuple[float, ...]:
    shares = [check.share("betas", as_number(beta)) for beta in betas]
    if len(shares) != 2 or 1 in shares:
        raise ValueError(f"betas must be two numbers below 1, not {betas}")
    decay = check.number("weight_decay", as_number(weight_decay))
    return decay, check.number("eps", as_number(eps)), *shares


class DictGroup(UserDict):
    """A view of one of the dicts. What is set through it also reaches a compiled step."""

    def __init__(self, group: dict[str, Any], place: int, settings: DictSettings) -> None:
        self.data, self._place, self._settings = group, place, settings
        self._built_with = {key: self[key] for key in ("lr", "weight_decay", "betas", "eps")}

    def is_setting(self, key: str) -> bool:
        return key == "lr"

    def __getitem__(self, key: str) -> Any:
        """A rate is a number: a Parameter that the caller kept would change with the next one."""
        value = self.data[key]
        return as_typed(as_number(value)) if key == "lr" else value

    def __setitem__(self, key: str, value: Any) -> None:
        before = self.data.copy()
        # Stock's schedulers need the rate to stay a Parameter.
        if key == "lr" and isinstance(before[key], Parameter):
            write(before[key], check.number(key, as_number(value)))
        else:
            self.data[key] = value
        try:
            self._settings.refresh(self._place)
        except (TypeError, ValueError):
            self.data.update(before)
            raise
