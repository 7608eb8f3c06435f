"""Stops the gradients of a model's integer inputs, and has its layers read a mask once.

Eager autograd wants a gradient for whatever derives from an argument of the differentiated
function, even from an integer. Each attention layer would compute that of the padding mask.
"""

from __future__ import annotations

import inspect
from functools import cache, wraps
from types import MethodType
from typing import Any, Callable

from mindspore import Tensor, nn, ops

from mindspore_fused._runtime import has_own_construct, is_differentiating
from mindspore_fused.fusion._change import Change
from mindspore_fused.fusion.mindone import is_whole_model
from mindspore_fused.fusion.mindone.masks import one_pass


def _constant(value: Any) -> Any:
    is_discrete = isinstance(value, Tensor) and not value.is_floating_point()
    return ops.stop_gradient(value) if is_discrete and is_differentiating() else value


@cache
def _with_constant_integers(construct: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(construct)  # A graph unwraps it, and drops unused gradients by itself.
    def call(*args: Any, **kwargs: Any) -> Any:
        with one_pass():
            return construct(*map(_constant, args), **{k: _constant(v) for k, v in kwargs.items()})

    return call


def change_for(model: nn.Cell) -> Change | None:
    """For the model that builds the masks, which is the one without a head."""
    construct = type(model).construct
    if not is_whole_model(model) or any(map(is_whole_model, model.cells())):
        return None
    if has_own_construct(model) or "attention_mask" not in inspect.signature(construct).parameters:
        return None
    bound = MethodType(_with_constant_integers(construct), model)
    return Change(
        "its mask is read once, and takes no needless gradient", None, {"construct": bound}
    )
