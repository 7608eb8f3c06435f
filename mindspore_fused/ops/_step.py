"""A whole optimizer step for many tensors, in one op. `nn.FusedOptimizer` checks the arguments."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

from mindspore import Parameter, Tensor

from mindspore_fused._catalog.step import ADAM, LAMB, LARS, MOMENTUM
from mindspore_fused._runtime import Choice, Kernel, choose, count_of, dispatch_lists, staged
from mindspore_fused.ops._step_fallback import fallback_step

_KERNELS = {kernel.name: Kernel(kernel) for pair in (ADAM, LAMB, MOMENTUM, LARS) for kernel in pair}


def take_step(
    name: str,
    lists: tuple[Sequence[Tensor], ...],
    settings: tuple[Any, ...],
    shadows: Sequence[Parameter] = (),
    ema_rate: float | Tensor = 0.0,
) -> None:
    """`lists` and `settings` are those of the entry point `name`, in its order."""
    if len(shadows) > 0:
        _run(name, lists + (shadows,), (ema_rate,) + settings, True)  # noqa: RUF005
    else:
        _run(name, lists, settings, False)


def _run(name: str, lists: Any, settings: tuple[Any, ...], has_ema: bool) -> None:
    op, count = _plan(name, has_ema, lists)

    def fallback(_: Tensor, *inputs: Any) -> None:
        fallback_step(name, has_ema, inputs[: len(lists)], inputs[len(lists) :])

    dispatch_lists(op, fallback, (count,), lists, settings)


@staged
def _plan(name: str, has_ema: bool, lists: Any) -> tuple[Choice, Tensor]:
    length = len(lists[0])
    kernel = _KERNELS[name + "Ema" * has_ema].for_lists_of(length)
    deciding = (
        lists[0][0],
        *lists[1],
    )  # The gradients may have any dtypes, and all else is float32.
    return choose(kernel, [*chain(*lists)], deciding=deciding), count_of(length)
