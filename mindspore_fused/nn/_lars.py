"""Layer-wise adaptive rate scaling around one of MindSpore's optimizers."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, Callable

import mindspore as ms
from mindspore import Parameter, Tensor, nn

from mindspore_fused._runtime import is_eager, uninterrupted
from mindspore_fused.nn._optimizer_wrapper import OptimizerWrapper, without_decay_or_scale
from mindspore_fused.nn._sgd_start import SgdStart
from mindspore_fused.nn._state import hold, require_whole_weights
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._lars import lars_flags, lars_scale, lars_step


def _is_adapted(parameter: Parameter) -> bool:
    return "LayerNorm" not in parameter.name and "bias" not in parameter.name


class LARS(OptimizerWrapper):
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
        if hasattr(optimizer, "skip_nonfinite"):
            raise TypeError("LARS goes inside: FusedOptimizer(LARS(optimizer))")
        require_whole_weights("LARS")
        for parameter in optimizer.parameters:
            check.require_float(parameter.name, parameter)
        is_fused = type(optimizer) in (nn.Momentum, nn.SGD) and not (
            optimizer.is_group and any(optimizer.grad_centralization_flags)
        )
        super().__init__(optimizer, optimizer if is_fused else without_decay_or_scale(optimizer))
        # It is never used. Stock's checkpoints hold it.
        self._fake_lr = Parameter(Tensor(0.0, ms.float32), name="fake_lr")
        self._is_fused, self._is_sgd = is_fused, is_fused and type(optimizer) is nn.SGD

        self._epsilon = check.number("epsilon", epsilon)
        self._coefficient = check.number("coefficient", coefficient)
        nesterov = getattr(optimizer, "nesterov" if self._is_sgd else "use_nesterov", False)
        self._flags = lars_flags(nesterov, use_clip, skip_zero_norm, decay_in_norm, self._is_sgd)
        self.use_clip = use_clip
        self.lars_flag = tuple(bool(lars_filter(p)) for p in self.parameters)
        self._successes = (True,) * len(self.parameters)  # A graph would recurse once for each.
        if self._is_sgd:
            hold(self, _start=SgdStart(optimizer))
        if not skip_zero_norm:
            _warn_of_zeros([p for p, adapts in zip(self.parameters, self.lars_flag) if adapts])

    def construct(self, gradients: Sequence[Tensor]) -> Any:
        return self._take_whole_step(gradients) if is_eager() else self._take_step(gradients)

    def _take_whole_step(self, gradients: Sequence[Tensor]) -> Any:
        with uninterrupted():
            return self._take_step(gradients)

    def _take_step(self, gradients: Sequence[Tensor]) -> Any:
        require_whole_weights("LARS")
        lr, decay = self._current_rates(), self._current_decay()
        trust = (self._coefficient, self._epsilon, self.loss_scale)
        momentum = self.opt.momentum if self._is_fused else 0.0
        dampening = self._start.next_dampening(True) if self._is_sgd else 0.0
        settings = (lr, decay, momentum, dampening, *trust, self._flags)
        if not self._is_fused:
            return self.opt(lars_scale(self.parameters, gradients, self.lars_flag, *settings))

        velocities = self.opt.accum if self._is_sgd else self.opt.moments
        lars_step(self.parameters, gradients, velocities, self.lars_flag, *settings)
        self._count_step()
        return self._successes


def _warn_of_zeros(adapted: list[Parameter]) -> None:
    stuck = [p.name for p in adapted if p.size and not p.init_data().asnumpy().any()]
    if stuck:
        warnings.warn(
            f"LARS can never move these tensors, because their norm is zero: {', '.join(stuck)}. "
            "Leave them out with lars_filter, or pass skip_zero_norm=True",
            stacklevel=3,
        )
