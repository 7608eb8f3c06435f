"""Which of a model's tensors an EMA averages, and the Parameters that hold their averages."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn

from mindspore_fused._runtime import OWN_MEMORY, Layout
from mindspore_fused.nn._model_tensors import ModelTensor, model_tensors, relisted, snapshot
from mindspore_fused.nn._state import copy_for, is_state, state
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._copy import copy_into
from mindspore_fused.ops._ema import one_with_their_sources

# The shadows to average and their sources, then the shadows to copy and theirs.
Pairs = tuple[tuple[Any, ...], ...]


class Shadows:
    """Follows the model: it finds a Parameter or a Cell that has been replaced since."""

    def __init__(
        self, model: nn.Cell, prefix: str, ignore_names: Iterable[str] | None, buffers: str
    ) -> None:
        self.model, self._prefix = model, prefix
        self._tensors, self._layout = model_tensors(model), Layout(model)
        names = {ignore_names} if isinstance(ignore_names, str) else set(ignore_names or ())
        if unknown := names - {t.name for t in self._tensors}:
            raise ValueError(f"ignore_names holds names that the model lacks: {sorted(unknown)}")
        self._known_to_be_live = names
        kept = [t for t in self._tensors if t.name not in names]
        kept = [t for t in kept if t.is_trained or buffers != "ignore"]
        if not kept:
            raise ValueError("model has no tensor to average")
        kept.sort(key=lambda t: not t.is_trained)
        self.of = {t: state(f"{prefix}.{t.name}", _widened(t)) for t in kept}
        self._copied = {t for t in kept if buffers == "copy" and not t.is_trained}

    def follow_model(self) -> None:
        if self._layout.has_changed():
            listed = relisted(self.model, [*self.of, *self._tensors])
            self._tensors, self._layout = listed, Layout(self.model)
        self._copied = {t for t in self._copied if not t.is_trained}
        unshadowed = {t.name for t in self._tensors if t not in self.of and t.is_trained}
        if new := unshadowed - self._known_to_be_live:
            self._known_to_be_live |= new
            warnings.warn(
                "these weights got no shadow when the EMA was built, and are not averaged: "
                f"{', '.join(sorted(new))}. Build the EMA from the model as it is trained",
                stacklevel=2,
            )

    def pairs(self) -> Pairs:
        self.follow_model()
        return self._pairs_of(self.of)

    def split(self, weights: Sequence[Parameter]) -> tuple[list[Parameter | None], Pairs]:
        """For each weight the shadow that averages it, if one does. Then all other pairs."""
        self.follow_model()
        averaged = {id(t.parameter): t for t in self.of if t not in self._copied}
        own = [averaged.get(id(weight)) for weight in weights]
        taken = set(own)
        others = self._pairs_of([t for t in self.of if t not in taken])
        return [t and self.of[t] for t in own], others

    def _pairs_of(self, tensors: Collection[ModelTensor]) -> Pairs:
        averaged = [t for t in tensors if t not in self._copied]
        copied = [t for t in tensors if t in self._copied]
        shadows, sources = [self.of[t] for t in averaged], [t.live for t in averaged]
        if shared := one_with_their_sources(shadows, sources):
            raise ValueError(
                f"{averaged[shared[0]].name} shares memory with its average, as after "
                f"set_data(shadow). {OWN_MEMORY}. To put the average in, use averaged()"
            )
        lists = (shadows, sources, [self.of[t] for t in copied], [t.live for t in copied])
        return tuple(map(tuple, lists))

    def copy_from_model(self) -> None:
        self.follow_model()
        copy_into(list(self.of.values()), [t.live for t in self.of])

    def in_order_of_parameters(self) -> tuple[Parameter, ...]:
        """A Parameter without a shadow stands for itself."""
        return tuple(self.of.get(t, t.live) for t in self._tensors if t.parameter is not None)

    def averaged_state(self) -> dict[str, Parameter]:
        self.follow_model()
        # The model may hold this EMA.
        listed = [t for t in self._tensors if t in self.of or not is_state(t.live)]
        return {
            t.name: Parameter(snapshot(self.of.get(t, t.live)), t.name, t.is_trained)
            for t in listed
        }

    def load(self, stored: Mapping[str, Any]) -> None:
        names = [t.name for t in self.of]
        # One prefix for all, so that a missing shadow never passes as the live weight beside it.
        prefixes = (f"{self._prefix}.", "ema.", "ema..")
        prefix = next((p for p in prefixes if any(p + name in stored for name in names)), "")
        shadows, values = list(self.of.values()), [stored.get(prefix + name) for name in names]
        faults = [_fault(prefix + name, *pair) for name, *pair in zip(names, values, shadows)]
        if any(faults):
            raise ValueError(f"state cannot be loaded: {'; '.join(filter(None, faults))}")
        copy_into(shadows, [copy_for(shadow, value) for shadow, value in zip(shadows, values)])


def _widened(tensor: ModelTensor) -> np.ndarray:
    dtype = tensor.live.dtype
    if dtype not in (*check.FLOATS, *check.INTEGERS):
        raise TypeError(f"{tensor.name} is {dtype}, which has no average. Put it in ignore_names")
    values: np.ndarray = tensor.live.asnumpy()
    return values.astype(np.float32) if dtype in (ms.float16, ms.bfloat16) else values


def _fault(key: str, value: Any, shadow: Parameter) -> str | None:
    if value is None:
        return f"{key} is missing"
    if not isinstance(value, (Tensor, np.ndarray)):
        return f"{key} is a {type(value).__name__}, not a Tensor"
    if tuple(value.shape) != shadow.shape:
        return f"{key} has shape {tuple(value.shape)}, not {shadow.shape}"
    return None
