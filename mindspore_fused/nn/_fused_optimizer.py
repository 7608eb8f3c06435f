"""An optimizer's step, clipping and an EMA, in one pass over the weights."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from mindspore_fused._runtime import (
    adopt_members,
    compiling,
    distinct_dtypes,
    is_eager,
    leaf_for_rewriting,
    staged,
    uninterrupted,
    without_amp,
)
from mindspore_fused.nn._ema import EMA
from mindspore_fused.nn._ema_shadows import Pairs
from mindspore_fused.nn._scalars import as_setting, is_finite, read, store, where
from mindspore_fused.nn._state import FullPrecision, hold, require_whole_weights, state, write
from mindspore_fused.nn._step_methods import Method, method_of
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._global_norm import global_norm
from mindspore_fused.ops._numbers import as_number
from mindspore_fused.ops._step import take_step

# The step would not see another object under these names. A Parameter takes the value in place.
_FIXED = (
    *("optimizer", "ema", "clip_norm", "skip_nonfinite", "param_groups", "global_step"),
    *("learning_rate", "weight_decay", "momentum", "beta1", "beta2", "eps", "loss_scale"),
)


@leaf_for_rewriting
class FusedOptimizer(FullPrecision, nn.Optimizer):
    """Steps as `optimizer` would, on its state and with its checkpoint keys, in one pass.

    That pass also clips the gradients to a joint norm of `clip_norm`, and updates `ema`. With
    `skip_nonfinite`, a step whose gradients are not finite changes nothing.
    """

    def __init__(
        self,
        optimizer: nn.Cell,
        *,
        clip_norm: float | None = None,
        ema: EMA | None = None,
        skip_nonfinite: bool = False,
    ) -> None:
        nn.Cell.__init__(self, auto_prefix=False)  # The rest of an Optimizer is `optimizer`'s.
        require_whole_weights("FusedOptimizer")
        method, weights = method_of(optimizer), tuple(optimizer.parameters)
        _require_float32(weights)
        limit = None if clip_norm is None else check.limit("clip_norm", as_number(clip_norm))
        skips = check.flag("skip_nonfinite", skip_nonfinite)
        if ema is not None:
            _require_ema_of(weights, ema)
        optimizer.init_parameters_data()

        adopt_members(self, optimizer)
        super().__setattr__("ema", ema)
        hold(
            self,
            optimizer=optimizer,
            param_groups=method.param_groups,
            _method=method,
            _weights=weights,
            _clip_norm=limit,
            _skips=skips,
            _norm=state(f"fused_grad_norm.{weights[0].name}", np.float32(0)),
            _claim=None if ema is None else ema._hand_over(),
            **method.lacking,
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _FIXED:
            super().__setattr__(name, value)
        elif isinstance(held := getattr(self, name, None), Parameter):
            write(held, as_number(value))
        else:
            raise AttributeError(f"{name} cannot be set: use param_groups, or wrap a new optimizer")

    def extend_repr(self) -> str:
        kind = type(self.optimizer).__name__
        return f"{kind}, clip_norm={self._clip_norm}, skip_nonfinite={self._skips}"

    @property
    def global_step(self) -> Tensor:
        return self._method.global_step()

    @property
    def clip_norm(self) -> float | None:
        return self._clip_norm

    @property
    def skip_nonfinite(self) -> bool:
        return self._skips

    @property
    def grad_norm(self) -> Tensor:
        """Of the last step's gradients, without the loss scale and before clipping."""
        if self._clip_norm is None and not self._skips:
            raise RuntimeError(
                "grad_norm is measured only with clip_norm or skip_nonfinite, because it costs a "
                'pass over the gradients. clip_norm=float("inf") measures it and clips nothing'
            )
        return without_amp(_copied, self._norm)

    @property
    def was_skipped(self) -> Tensor:
        """Whether the last step was."""
        return without_amp(_is_not_finite, self._norm) if self._skips else Tensor(False)

    def get_lr(self) -> Any:
        return self.optimizer.get_lr() if self.dynamic_lr else self.learning_rate

    def get_lr_parameter(self, param: Any) -> Any:
        return self.optimizer.get_lr_parameter(param)

    def construct(self, gradients: Sequence[Tensor]) -> Any:
        _prepare(self, gradients)
        return self._take_whole_step(gradients) if is_eager() else self._take_step(gradients)

    def _take_whole_step(self, gradients: Sequence[Tensor]) -> Any:
        with uninterrupted():
            return without_amp(self._take_step, gradients)

    def _take_step(self, gradients: Sequence[Tensor]) -> Any:
        grad_scale, is_taken = self._measure(gradients)
        settings = (grad_scale, where(is_taken, 1.0, 0.0), *self._method.settings(is_taken))
        if self.ema is None:
            self._step_parts(gradients, settings, 0.0)
        else:
            step, phase, acts, rate = self.ema._advance(is_taken)
            self._step_parts(gradients, settings, as_setting(rate))
            self.ema._finish(self._other_pairs, step, phase, acts, rate)
        self._method.count(is_taken)
        # As `mint` does. After an error under a gradient, MindSpore does not run a jitted function
        # that returns a tuple of constants.
        return True

    def _step_parts(self, gradients: Sequence[Tensor], settings: Any, ema_rate: Any) -> None:
        if self._averaged is not None:
            self._averaged.step(gradients, settings, ema_rate)
        if self._unaveraged is not None:
            self._unaveraged.step(gradients, settings, 0.0)

    def _measure(self, gradients: Sequence[Tensor]) -> tuple[Any, Any]:
        """What the gradients are multiplied by, and whether the step is taken."""
        unscale = 1 / self._method.loss_scale
        if self._clip_norm is None and not self._skips:
            return unscale, True
        norm = read(global_norm(gradients)) * unscale
        store((self._norm,), (norm,))
        is_taken = is_finite(norm) if self._skips else True
        if self._clip_norm is None:
            return unscale, is_taken
        # A NaN norm gives NaN, as in clip_by_global_norm, so that a diverged step stays visible.
        is_within = norm <= self._clip_norm
        factor = where(is_within, 1.0, self._clip_norm / where(is_within, 1.0, norm))
        return unscale * factor, is_taken


def _copied(norm: Tensor) -> Tensor:
    return norm * 1


def _is_not_finite(norm: Tensor) -> Tensor:
    return ops.logical_not(ops.isfinite(norm))


def _require_float32(weights: Sequence[Parameter]) -> None:
    if distinct_dtypes(weights) != [ms.float32]:
        other = next(weight for weight in weights if weight.dtype != ms.float32)
        raise TypeError(
            f"FusedOptimizer needs float32 weights, and {other.name} is {other.dtype}. In 16 bits "
            "small updates would vanish: keep the weights in float32, and compute in 16 bits with "
            "mindspore.amp or to_float"
        )


def _require_ema_of(weights: Sequence[Parameter], ema: Any) -> None:
    if not isinstance(ema, EMA):
        raise TypeError(f"ema must be a mindspore_fused.nn.EMA, not {type(ema).__name__}")
    if set(map(id, weights)).isdisjoint(id(t.live) for t in ema._shadows.of):
        raise ValueError("ema averages none of the optimizer's weights: build both on one model")


_for_each = ops.HyperMap()


def _item(items: Sequence[Tensor], place: int) -> Tensor:
    return items[place]


@ms.jit_class
class _Part:
    """The weights at `places`, which one op steps: either all have shadows, or none."""

    def __init__(self, method: Method, weights: Any, places: Sequence[int], shadows: Any) -> None:
        self.kernel, self.places, self.shadows = method.kernel, tuple(places), tuple(shadows)
        self.is_whole = len(places) == len(weights)
        lists = (weights, *method.state)
        if not self.is_whole:
            lists = tuple(tuple(tensors[i] for i in places) for tensors in lists)
            self.index = Tensor(np.array(places, np.int32))
        self.weights, self.state = lists[0], lists[1:]

    def step(self, gradients: Sequence[Tensor], settings: tuple[Any, ...], ema_rate: Any) -> None:
        if not self.is_whole:
            gradients = _for_each(partial(_item, tuple(gradients)), self.places)
        own = tuple([self._own(setting) for setting in settings])
        lists = (self.weights, gradients, *self.state)
        take_step(self.kernel, lists, own, self.shadows, ema_rate)

    def _own(self, setting: Any) -> Any:
        if isinstance(setting, int):  # Flags.
            return setting
        given = as_setting(setting)
        if self.is_whole or not isinstance(given, Tensor) or given.size == 1:
            return given
        return ops.gather(given, self.index, 0)


@staged
def _prepare(fused: FusedOptimizer, gradients: Any) -> bool:
    """Checks before anything is written, and leaves the lists where a graph reads them."""
    require_whole_weights("FusedOptimizer")
    method, weights, ema = fused._method, fused._weights, fused.ema
    check.require_some_floats("gradients", gradients)
    check.require_same_shapes("gradients", gradients, "parameters", weights)
    if ms.float64 in distinct_dtypes(gradients):
        raise TypeError("gradients must be float32, float16 or bfloat16, not float64")
    shadows: list[Parameter | None] = [None] * len(weights)
    others: Pairs = ()
    if ema is not None:
        ema._require_stepped_by(fused._claim)
        shadows, others = ema._shadows.split(weights)
    averaged = [i for i, shadow in enumerate(shadows) if shadow is not None]
    unaveraged = [i for i, shadow in enumerate(shadows) if shadow is None]
    with compiling(False):
        _require_float32(weights)
        method.refresh()
        own = [shadows[i] for i in averaged]
        hold(
            fused,
            _averaged=_Part(method, weights, averaged, own) if averaged else None,
            _unaveraged=_Part(method, weights, unaveraged, ()) if unaveraged else None,
            _other_pairs=others,
        )
    return True
