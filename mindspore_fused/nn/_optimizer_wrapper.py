"""What it takes to stand in for one of MindSpore's optimizers, whatever the rule."""

from __future__ import annotations

import copy
from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor, nn

from mindspore_fused.nn._param_groups import Rates, WeightDecay, param_groups
from mindspore_fused.nn._state import FullPrecision, hold


class OptimizerWrapper(FullPrecision, nn.Optimizer):
    """Has the Parameters, rates, decay, groups and loss scale of `optimizer`, and leaves it alone.

    `stepper` becomes `self.opt`, whose state goes into checkpoints: `optimizer`, or a twin of it.
    """

    def __init__(self, optimizer: nn.Optimizer, stepper: nn.Optimizer) -> None:
        # An Optimizer must be given a Parameter. Stock's LARS saves one of this name.
        super().__init__(0.0, [Parameter(Tensor(0.0), name="fake_param")])
        self.opt = stepper
        self._mirror(optimizer)
        decay = WeightDecay(optimizer)
        hold(self, _decay=decay, param_groups=param_groups(optimizer, decay))
        hold(self, _rates=Rates.of(optimizer))

    def _mirror(self, optimizer: nn.Optimizer) -> None:
        """Train cells and callbacks look these up on the outer optimizer."""
        self.global_step = optimizer.global_step
        self.parameters = optimizer.parameters
        self._user_parameters += [p.name for p in self.parameters]
        del self._params["learning_rate"]
        for name in ("learning_rate", "dynamic_lr", "is_group", "is_group_lr", "loss_scale"):
            hold(self, **{name: getattr(optimizer, name)})

    def get_lr(self) -> Any:
        return self.opt.get_lr()

    def get_lr_parameter(self, param: Any) -> Any:
        return self.opt.get_lr_parameter(param)

    def _current_rates(self) -> Tensor:
        return self._rates.at(self.global_step)

    def _current_decay(self) -> Tensor:
        return self._decay.at(self.global_step)

    def _count_step(self) -> None:
        self.assignadd(self.global_step, self.global_step_increase_tensor)


def without_decay_or_scale(optimizer: nn.Optimizer) -> nn.Optimizer:
    """A twin with the same Parameters, for a wrapper that applies decay and loss scale itself."""
    twin = copy.copy(optimizer)
    twin.__dict__ = {**optimizer.__dict__, "compile_cache": set()}  # A Cell's copy shares it.
    twin.decay_flags = (False,) * len(optimizer.parameters)
    twin.exec_weight_decay = twin.need_scale = False
    twin.reciprocal_scale = Tensor(1.0, ms.float32)
    return twin
