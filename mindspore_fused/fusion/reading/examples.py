"""Learns how each Cell of a model is called, from one run on the user's inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

from mindspore import Parameter, Tensor, nn

from mindspore_fused._runtime import aside, precision_flags, share_forward_hooks, without_amp
from mindspore_fused.fusion._plans import Path
from mindspore_fused.fusion.reading.calls import Call, described, parameters_of
from mindspore_fused.fusion.reading.stand_in import copy_tree

_LARGEST_STATE = 2**22  # Elements. Anything larger is taken for a frozen weight.


def _private(_: Path, tensor: Tensor) -> Tensor:
    """A copy of what a forward pass might write to."""
    if tensor.size > _LARGEST_STATE or (isinstance(tensor, Parameter) and tensor.requires_grad):
        return tensor
    values = Tensor(tensor.asnumpy().copy(), tensor.dtype)
    return Parameter(values, tensor.name, False) if isinstance(tensor, Parameter) else values


def calls_in(model: nn.Cell, inputs: Any) -> dict[int, list[Call]]:
    """By the id of the Cell. A copy of the model runs, eagerly and not in training."""
    calls: dict[int, list[Call]] = defaultdict(list)

    def listen(cell: nn.Cell, twin: nn.Cell) -> None:
        twin.add_flags(training=False, **precision_flags(cell))
        share_forward_hooks(cell, twin)
        defaults, construct = parameters_of(cell), twin.construct

        def recorded(*args: Any, **kwargs: Any) -> Any:
            call = described({**dict(zip(defaults or (), args)), **kwargs}, defaults or {})
            calls[id(cell)].append(call)
            return construct(*args, **kwargs)

        if defaults is not None:
            vars(twin)["construct"] = recorded

    twin = copy_tree(model, type, _private, listen)
    args = inputs if isinstance(inputs, (tuple, list)) else (inputs,)
    try:
        with aside(eagerly=True):
            if isinstance(inputs, Mapping):
                without_amp(partial(twin, **inputs))
            else:
                without_amp(twin, *args)
    except Exception as error:
        raise ValueError(f"the model fails on example_inputs: {error}") from error
    return calls
