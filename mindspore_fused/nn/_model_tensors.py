"""A model's Parameters and registered buffers, by the names they had when they were listed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mindspore import Parameter, Tensor, nn

from mindspore_fused._runtime import is_persistent
from mindspore_fused.ops._copy import copy_into
from mindspore_fused.ops._precision import cast


@dataclass(frozen=True, eq=False)
class ModelTensor:
    name: str
    parameter: Parameter | None = None
    # A Cell may replace a buffer by assignment, so it is looked up at each use.
    owner: nn.Cell | None = None
    attribute: str = ""

    @property
    def live(self) -> Tensor:
        return getattr(self.owner, self.attribute) if self.parameter is None else self.parameter

    @property
    def is_trained(self) -> bool:
        return self.parameter is not None and self.parameter.requires_grad


def model_tensors(model: nn.Cell) -> list[ModelTensor]:
    """Tied tensors appear once. Buffers that are not persistent are caches, and are left out."""
    model.check_names_and_refresh_name()  # As the model's first call would.
    model.init_parameters_data()
    found = {id(p): ModelTensor(p.name, p) for p in model.get_parameters()}
    for path, cell in model.cells_and_names():
        for name, buffer in cell.named_buffers(recurse=False):
            if is_persistent(cell, name):
                full_name = f"{path}.{name}" if path else name
                found.setdefault(id(buffer), ModelTensor(full_name, None, cell, name))
    return list(found.values())


def overwrite(tensors: Sequence[ModelTensor], values: Sequence[Tensor]) -> None:
    """In place, so that compiled code and optimizers keep seeing them."""
    pairs = [(t.parameter, value) for t, value in zip(tensors, values) if t.parameter is not None]
    copy_into([parameter for parameter, _ in pairs], [value for _, value in pairs])
    for tensor, value in zip(tensors, values):
        if tensor.parameter is None:
            tensor.live.copy_(cast(value, tensor.live.dtype))
