"""How each optimizer that FusedOptimizer covers maps onto a kernel of csrc/core/step_rule.h."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Callable

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, mint, nn
from mindspore.experimental import optim

from mindspore_fused.nn._dict_groups import DictGroup, DictSettings, refuse_options
from mindspore_fused.nn._lars import LARS
from mindspore_fused.nn._param_groups import Rates, WeightDecay, param_groups
from mindspore_fused.nn._scalars import add, read, real, sqrt, store, where
from mindspore_fused.nn._sgd_start import SgdStart
from mindspore_fused.ops._lars import lars_flags


@ms.jit_class
class Method:
    kernel: str
    state: tuple[tuple[Parameter, ...], ...]  # The kernel's lists after the gradients.
    counter: Parameter
    param_groups: list[Any]
    loss_scale = 1.0
    lacking: Mapping[str, Any] = {}  # What callbacks look up on an optimizer, and this one lacks.

    def global_step(self) -> Tensor:
        return self.counter

    def refresh(self) -> None:
        """Takes in what was changed from Python. For eager and staged code."""

    def settings(self, is_taken: Any) -> tuple[Any, ...]:
        """The kernel's, from `lr` on, for the step that is about to be taken."""
        raise NotImplementedError

    def count(self, is_taken: Any) -> None:
        steps = read(self.counter)
        store((self.counter,), (where(is_taken, add(steps, 1), steps),))


class _DictAdam(Method):
    """PyTorch's Adam and AdamW."""

    kernel = "AdamStep"

    def __init__(self, optimizer: nn.Cell) -> None:
        self.state = tuple(optimizer.exp_avg), tuple(optimizer.exp_avg_sq)
        self.counter, self.given = optimizer.state_step, DictSettings(optimizer)
        self.param_groups = [
            DictGroup(group, i, self.given) for i, group in enumerate(optimizer.param_groups)
        ]
        self.is_decoupled = type(optimizer) is not mint.optim.Adam
        self.first_count = -1 if type(optimizer) is mint.optim.AdamW else 0
        is_group = len(optimizer.lrs) > 1
        self.lacking = {
            "learning_rate": self.given.own_rates if is_group else optimizer.lrs[0],
            "is_group": is_group,
            "is_group_lr": is_group,
            "dynamic_lr": False,
            "loss_scale": 1.0,
        }

    def refresh(self) -> None:
        self.given.refresh()

    def settings(self, is_taken: Any) -> tuple[Any, ...]:
        given, step = self.given, real(add(read(self.counter), 1 - self.first_count))
        decays = (0.0, given.decay) if self.is_decoupled else (given.decay, 0.0)
        lr = given.rates.at(self.counter)
        return (lr, *decays, given.rate1, given.rate2, given.epsilon, step, 1.0)

    def global_step(self) -> Tensor:
        return (self.counter - self.first_count).astype(ms.int32).reshape(1)


class _OfNn(Method):
    """Those of `mindspore.nn` share their rates, decay, groups and loss scale."""

    def __init__(self, optimizer: nn.Optimizer, *state: Any) -> None:
        centralises = optimizer.is_group and any(optimizer.grad_centralization_flags)
        refuse_options(optimizer, grad_centralization=centralises)
        self.state, self.counter = tuple(map(tuple, state)), optimizer.global_step
        self.rates, self.decay = Rates.of(optimizer), WeightDecay(optimizer)
        self.param_groups = param_groups(optimizer, self.decay)
        self.loss_scale = optimizer.loss_scale


class _AdamWeightDecay(_OfNn):
    """It has no bias correction."""

    kernel = "AdamStep"

    def __init__(self, optimizer: nn.Optimizer, *state: Any) -> None:
        super().__init__(optimizer, *(state or (optimizer.moments1, optimizer.moments2)))
        given = optimizer.beta1, optimizer.beta2, optimizer.eps
        self.beta1, self.beta2, self.epsilon = [x.asnumpy().item() for x in given]

    def corrections(self) -> tuple[Any, Any]:
        """The kernel's `step` and `gain`."""
        return 0.0, 1.0

    def decays(self) -> tuple[Any, Any]:
        return 0.0, self.decay.at(self.counter)

    def settings(self, is_taken: Any) -> tuple[Any, ...]:
        lr = self.rates.at(self.counter)
        return (
            lr,
            *self.decays(),
            1 - self.beta1,
            1 - self.beta2,
            self.epsilon,
            *self.corrections(),
        )


class _Lamb(_AdamWeightDecay):
    kernel = "LambStep"

    def corrections(self) -> tuple[Any, Any]:
        return real(add(read(self.counter), 1)), 1.0


class _Adam(_AdamWeightDecay):
    """It keeps its betas' powers, adds the decay to the gradient, and leaves `epsilon` alone."""

    def __init__(self, optimizer: nn.Adam) -> None:
        options = ("use_amsgrad", "use_nesterov", "use_lazy", "use_offload")
        refuse_options(optimizer, **{name: getattr(optimizer, name) for name in options})
        super().__init__(optimizer, optimizer.moment1, optimizer.moment2)
        self.power1, self.power2 = optimizer.beta1_power, optimizer.beta2_power

    def corrections(self) -> tuple[Any, Any]:
        power1, power2 = read(self.power1) * self.beta1, read(self.power2) * self.beta2
        return 0.0, sqrt(1 - power2) / (1 - power1)

    def decays(self) -> tuple[Any, Any]:
        return self.decay.at(self.counter), 0.0

    def count(self, is_taken: Any) -> None:
        steps = read(self.counter)
        power1 = read(self.power1) * where(is_taken, self.beta1, 1.0)
        power2 = read(self.power2) * where(is_taken, self.beta2, 1.0)
        counted = where(is_taken, add(steps, 1), steps)
        store((self.counter, self.power1, self.power2), (counted, power1, power2))


class _Momentum(_OfNn):
    """And SGD."""

    kernel = "MomentumStep"

    def __init__(self, optimizer: nn.Momentum | nn.SGD) -> None:
        is_sgd = type(optimizer) is nn.SGD
        super().__init__(optimizer, optimizer.accum if is_sgd else optimizer.moments)
        self.momentum, self.start = optimizer.momentum, SgdStart(optimizer) if is_sgd else None
        nesterov = optimizer.nesterov if is_sgd else optimizer.use_nesterov
        self.flags = lars_flags(nesterov, False, False, False, is_sgd)

    def dampening(self, is_taken: Any) -> Any:
        return 0.0 if self.start is None else self.start.next_dampening(is_taken)

    def settings(self, is_taken: Any) -> tuple[Any, ...]:
        lr, decay = self.rates.at(self.counter), self.decay.at(self.counter)
        return lr, decay, self.momentum, self.dampening(is_taken), self.flags


class _Lars(_Momentum):
    kernel = "LarsStep"

    def __init__(self, lars: LARS) -> None:
        if type(lars.opt) not in (nn.Momentum, nn.SGD):
            raise TypeError(
                f"FusedOptimizer covers LARS over Momentum or SGD, not {type(lars.opt).__name__}"
            )
        super().__init__(lars.opt)
        self.decay, self.param_groups, self.flags = lars._decay, lars.param_groups, lars._flags
        self.adapt = Tensor(np.array(lars.lars_flag, np.float32))
        self.trust = lars._coefficient, lars._epsilon

    def settings(self, is_taken: Any) -> tuple[Any, ...]:
        lr, decay = (
            self.rates.at(self.counter),
            read(self.decay.at(self.counter)) * read(self.adapt),
        )
        momentum = (self.momentum, self.dampening(is_taken), self.flags)
        return (lr, decay, *momentum, self.adapt, *self.trust)


_METHODS: dict[type, tuple[str, Callable[[Any], Method]]] = {
    mint.optim.AdamW: ("mint.optim.AdamW", _DictAdam),
    mint.optim.Adam: ("mint.optim.Adam", _DictAdam),
    optim.AdamW: ("experimental.optim.AdamW", _DictAdam),
    nn.AdamWeightDecay: ("nn.AdamWeightDecay", _AdamWeightDecay),
    nn.Adam: ("nn.Adam", _Adam),
    nn.Lamb: ("nn.Lamb", _Lamb),
    nn.Momentum: ("nn.Momentum", _Momentum),
    nn.SGD: ("nn.SGD", _Momentum),
    LARS: ("mindspore_fused.nn.LARS", _Lars),
}


def method_of(optimizer: Any) -> Method:
    """By the exact class, because a subclass may step otherwise."""
    if isinstance(optimizer, type):
        raise TypeError(f"optimizer must be an instance: {optimizer.__name__}(parameters, ...)")
    given = type(optimizer)
    if given not in _METHODS:
        raise TypeError(
            f"FusedOptimizer does not cover {given.__module__}.{given.__qualname__}. It takes "
            f"{', '.join(name for name, _ in _METHODS.values())}, and no subclass"
        )
    return _METHODS[given][1](optimizer)
