"""A model's Parameters and registered buffers, by the names they had when they were listed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from mindspore_fused._runtime import (
    OWN_MEMORY,
    Extents,
    extent,
    has_bfloat16,
    has_copy_in_place,
    is_persistent,
    why_unwritable,
)
from mindspore_fused.nn._state import copy_for
from mindspore_fused.ops._copy import copy_into
from mindspore_fused.ops._precision import cast


@dataclass(eq=False)
class ModelTensor:
    name: str
    path: str  # Of attributes, from the model. A Parameter's name can be anything.
    parameter: Parameter | None = None
    # A Cell may replace a buffer by assignment, so it is looked up at each use.
    owner: nn.Cell | None = None

    @property
    def attribute(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def live(self) -> Tensor:
        return getattr(self.owner, self.attribute) if self.parameter is None else self.parameter

    @property
    def is_trained(self) -> bool:
        return self.parameter is not None and self.parameter.requires_grad

    def move_to_own_memory(self, values: Tensor) -> None:
        """What has been compiled may go on reading the old memory."""
        own = copy_for(self.live, values)
        if self.parameter is not None:
            self.parameter.set_data(own)
        elif self.owner is not None:
            self.owner.register_buffer(self.attribute, own)


def model_tensors(model: nn.Cell) -> list[ModelTensor]:
    """Tied tensors appear once. Buffers that are not persistent are caches, and are left out."""
    model.check_names_and_refresh_name()  # As the model's first call would.
    model.init_parameters_data()
    found = {id(p): ModelTensor(p.name, path, p) for path, p in model.parameters_and_names()}
    for prefix, cell in model.cells_and_names():
        for name, buffer in cell.named_buffers(recurse=False):
            if is_persistent(cell, name):
                path = f"{prefix}.{name}" if prefix else name
                found.setdefault(id(buffer), ModelTensor(path, path, None, cell))
    return list(found.values())


def relisted(model: nn.Cell, before: Sequence[ModelTensor]) -> list[ModelTensor]:
    """The model's tensors now. One of `before` is kept where it has moved, or has been replaced by
    a tensor of its shape, and then stands for the replacement."""
    now = model_tensors(model)
    by_identity = {id(t.live): t for t in before}
    present = {id(t.live) for t in now}
    replaced = {t.path: t for t in before if id(t.live) not in present}
    for i, new in enumerate(now):
        old = by_identity.get(id(new.live)) or replaced.get(new.path)
        if old is not None and old.live.shape == new.live.shape:
            old.path, old.parameter, old.owner = new.path, new.parameter, new.owner
            now[i] = old
    return now


def overwrite(tensors: Sequence[ModelTensor], values: Sequence[Tensor]) -> None:
    """In place, so that compiled code and optimizers keep seeing them. All, or none."""
    pairs = _to_write([(t, value) for t, value in zip(tensors, values) if t.parameter is not None])
    copy_into([t.parameter for t, _ in pairs], [value for _, value in pairs])
    for tensor, value in zip(tensors, values):
        if tensor.parameter is None:
            _overwrite_buffer(tensor, value)


def _overwrite_buffer(buffer: ModelTensor, values: Tensor) -> None:
    live = buffer.live
    if why_unwritable(live) or (live.dtype == ms.bfloat16 and not has_bfloat16()):
        buffer.move_to_own_memory(values)
    elif has_copy_in_place():
        live.copy_(cast(values, live.dtype))
    else:
        ops.assign(live, copy_for(live, values))


def _to_write(pairs: list[tuple[ModelTensor, Tensor]]) -> list[tuple[ModelTensor, Tensor]]:
    """Leaves out what cannot be written but need not be, as a frozen view or a second name."""
    kept, written = [], Extents()
    for tensor, value in pairs:
        fault, held = why_unwritable(tensor.live), tensor.live
        if not fault and (hit := written.overlapping(extent(tensor.live))):
            theirs, (other, its_value) = hit
            fault = f"shares memory with {other.name}"
            held = its_value if theirs == extent(tensor.live) else held
        if not fault:
            written.add(extent(tensor.live), (tensor, value))
            kept.append((tensor, value))
        elif not are_equal(copy_for(tensor.live, held), value):
            raise ValueError(f"{tensor.name} must be written in place, but {fault}. {OWN_MEMORY}")
    return kept


def snapshot(tensor: Tensor) -> Tensor:
    """A copy in the host's memory."""
    return Tensor(tensor.asnumpy().copy())


def are_equal(tensor: Tensor, values: Tensor) -> bool:
    """Whether `tensor` holds, bit for bit, what `values` round to in its dtype."""
    held: np.ndarray = tensor.asnumpy()
    given = values.asnumpy().astype(held.dtype)
    return held.shape == given.shape and held.tobytes() == given.tobytes()
