"""Layer-wise adaptive rate scaling around one of MindSpore's optimizers."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Sequence
from typing import Any, Callable

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from mindspore_fused.nn._param_groups import WeightDecay, param_groups
from mindspore_fused.nn._state import FullPrecision, hold, require_whole_weights
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._ema import average
from mindspore_fused.ops._lars import lars_flags, lars_scale, lars_step


def _is_adapted(parameter: Parameter) -> bool:
    return "LayerNorm" not in parameter.name and "bias" not in parameter.name


class LARS(FullPrecision, nn.Optimizer):
    """Scales each gradient by `coefficient * |w| / (|g| + weight_decay * |w| + epsilon)`.

    Rates, decay and loss scale are those of `optimizer`, which is left unchanged. Over Momentum or
    SGD the whole step is one op. A Parameter that `lars_filter` rejects is neither adapted nor
    decayed. `skip_zero_norm` gives timm's variant, and with `decay_in_norm` MoCo v3's.
    """

    def __init__(
        self,
        optimizer: nn.Optimizer,
        epsilon: float = 1e-5,
        coefficient: float = 0.001,
        use_clip: bool = False,
        lars_filter: Callable[[Parameter], bool] = _is_adapted,
        *,
        skip_zero_norm: bool = False,
        decay_in_norm: bool = False,
    ) -> None:
        if not isinstance(optimizer, nn.Optimizer) or isinstance(optimizer, LARS):
            raise TypeError(
                f"optimizer must be one of mindspore.nn, not {type(optimizer).__name__}"
            )
        # The two fakes are never used. Stock's checkpoints hold them.
        super().__init__(0.0, [Parameter(Tensor(0.0), name="fake_param")])
        self._fake_lr = Parameter(Tensor(0.0, ms.float32), name="fake_lr")
        require_whole_weights("LARS")
        self._is_fused = type(optimizer) in (nn.Momentum, nn.SGD) and not (
            optimizer.is_group and any(optimizer.grad_centralization_flags)
        )
        self._is_sgd = self._is_fused and type(optimizer) is nn.SGD
        self.opt = optimizer if self._is_fused else _without_decay_or_scale(optimizer)
        self._mirror(optimizer)

        self._epsilon = check.number("epsilon", epsilon)
        self._coefficient = check.number("coefficient", coefficient)
        nesterov = getattr(optimizer, "nesterov" if self._is_sgd else "use_nesterov", False)
        self._flags = lars_flags(nesterov, use_clip, skip_zero_norm, decay_in_norm)
        self.use_clip = use_clip
        self.lars_flag = tuple(bool(lars_filter(p)) for p in self.parameters)
        decay = WeightDecay(optimizer)
        hold(self, _decay=decay, param_groups=param_groups(optimizer, decay))
        self._index_rates(optimizer)
        if self._is_sgd:
            sizes = [stat.size or np.inf for stat in optimizer.stat]
            self._smallest = sizes.index(min(sizes))
        if not skip_zero_norm:
            _warn_of_zeros([p for p, adapts in zip(self.parameters, self.lars_flag) if adapts])

    def _mirror(self, optimizer: nn.Optimizer) -> None:
        """Train cells and callbacks look these up on the outer optimizer."""
        self.global_step = optimizer.global_step
        self.parameters = optimizer.parameters
        self._user_parameters += [p.name for p in self.parameters]
        del self._params["learning_rate"]
        for name in ("learning_rate", "dynamic_lr", "is_group", "is_group_lr", "loss_scale"):
            hold(self, **{name: getattr(optimizer, name)})

    def _index_rates(self, optimizer: nn.Optimizer) -> None:
        """Prepares to evaluate a group's rate once. Stock does it for each tensor."""
        rates = list(optimizer.learning_rate) if self.is_group_lr else [optimizer.learning_rate]
        distinct = {id(rate): rate for rate in rates}
        index = Tensor([list(distinct).index(id(rate)) for rate in rates], ms.int32)
        hold(self, _rates=tuple(distinct.values()), _rate_index=index)

    def get_lr(self) -> Any:
        return self.opt.get_lr()

    def get_lr_parameter(self, param: Any) -> Any:
        return self.opt.get_lr_parameter(param)

    def _current_rates(self) -> Tensor:
        rates = [r(self.global_step).reshape(()) if self.dynamic_lr else r for r in self._rates]
        return rates[0] if len(rates) == 1 else ops.gather(ops.stack(rates), self._rate_index, 0)

    def _sgd_dampening(self) -> Any:
        """SGD does not dampen its first step, marked by ones in `stat`. This clears them."""
        is_first = self.opt.stat[self._smallest].reshape(-1)[0].astype(ms.float32)
        dampening = 0.0
        if self.opt.dampening != 0:
            dampening = self.opt.dampening * (1 - is_first) * ops.sign(self.opt.momentum)
        average(self.opt.stat, self.opt.accum, is_first)  # `accum` is still zero then.
        return dampening

    def construct(self, gradients: Sequence[Tensor]) -> Any:
        require_whole_weights("LARS")
        rules = (self.lars_flag, self._current_rates(), self._decay.at(self.global_step))
        trust = (self._coefficient, self._epsilon, self.loss_scale)
        if not self._is_fused:
            settings = (0.0, 0.0, *trust)
            return self.opt(lars_scale(self.parameters, gradients, *rules, settings, self._flags))

        velocities = self.opt.accum if self._is_sgd else self.opt.moments
        settings = (self.opt.momentum, self._sgd_dampening() if self._is_sgd else 0.0, *trust)
        lars_step(self.parameters, gradients, velocities, *rules, settings, self._flags)
        self.assignadd(self.global_step, self.global_step_increase_tensor)
        return (True,) * len(self.parameters)


def _without_decay_or_scale(optimizer: nn.Optimizer) -> nn.Optimizer:
    """A twin that shares all the Parameters. LARS applies the decay and the loss scale itself."""
    twin = copy.copy(optimizer)
    twin.__dict__ = {**optimizer.__dict__, "compile_cache": set()}  # A Cell's copy shares it.
    twin.decay_flags = (False,) * len(optimizer.parameters)
    twin.exec_weight_decay = twin.need_scale = False
    twin.reciprocal_scale = Tensor(1.0, ms.float32)
    return twin


def _warn_of_zeros(adapted: list[Parameter]) -> None:
    stuck = [p.name for p in adapted if p.size and not p.init_data().asnumpy().any()]
    if stuck:
        warnings.warn(
            f"LARS can never move these tensors, because their norm is zero: {', '.join(stuck)}. "
            "Leave them out with lars_filter, or pass skip_zero_norm=True",
            stacklevel=3,
        )
