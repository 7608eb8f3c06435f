"""What MindSpore keeps inside a Cell, for code that changes or bypasses one."""

from __future__ import annotations

import gc
import inspect
import time
from functools import cache
from operator import is_
from types import MethodType
from typing import Any, Callable

from mindspore import float16, nn

from mindspore_fused._runtime.private_apis import recompute_generator

_AROUND_A_CALL = (
    "_forward_pre_hook",
    "_forward_hook",
    "_backward_pre_hook",
    "_backward_hook",
    "_shard_fn",
    "_recompute_cell",
    "_saved_tensors_pack_hook",
    "has_bprop",
)
PRECISION_FLAGS = frozenset({"fp16", "fp32", "bf16"})
_MEMBER_TABLES = ("_params", "_params_list", "_buffers", "_cells")


def has_own_construct(cell: nn.Cell) -> bool:
    """Code that wraps `construct` for a while, as mindone does, leaves the class's on the Cell."""
    return "construct" in vars(cell) and cell.construct != MethodType(type(cell).construct, cell)


def is_wrapped(cell: nn.Cell) -> bool:
    """Whether calling it does more than run its class's `construct`."""
    return has_own_construct(cell) or any(getattr(cell, name, None) for name in _AROUND_A_CALL)


def can_bypass(child: nn.Cell, parent: nn.Cell) -> bool:
    """Whether calling `child` does no more than run its class's `construct` as part of `parent`."""
    return child.mixed_precision_type == parent.mixed_precision_type and not is_wrapped(child)


@cache
def bookkeeping() -> frozenset[str]:
    """The attributes that MindSpore gives every Cell."""
    return frozenset(vars(nn.Cell().to_float(float16))) - PRECISION_FLAGS


def precision_flags(cell: nn.Cell) -> dict[str, bool]:
    """What `to_float` has set. The Cell may have attributes of its own with these names."""
    flags = vars(cell).get("_func_graph_flags", {})
    return {name: flags[name] for name in PRECISION_FLAGS & flags.keys()}


def member_names(cell: nn.Cell) -> set[str]:
    return set(vars(cell)).union(*[vars(cell)[table] for table in _MEMBER_TABLES])


def copy_cell(cell: nn.Cell, new_class: Any, convert: Callable[[str, Any], Any]) -> nn.Cell:
    """A new Cell with `convert(name, member)` for each member. It has no flags and no hooks."""
    twin = new_class.__new__(new_class)
    nn.Cell.__init__(twin, auto_prefix=False)
    own = {name: value for name, value in vars(cell).items() if name not in bookkeeping()}
    tables = [(vars(twin), own)]
    tables += [(vars(twin)[table], vars(cell)[table]) for table in _MEMBER_TABLES]
    for new, old in tables:
        new.update({name: convert(name, value) for name, value in old.items()})
    return twin


def share_forward_hooks(cell: nn.Cell, twin: nn.Cell) -> None:
    vars(twin).update({name: vars(cell)[name] for name in bookkeeping() if "_forward_" in name})


def is_persistent(cell: nn.Cell, buffer_name: str) -> bool:
    """Whether checkpoints hold that buffer."""
    return buffer_name not in cell._non_persistent_buffers_set


class Layout:
    """Tells, faster than a walk, whether a model's Cells, Parameters and buffers are the same."""

    def __init__(self, model: nn.Cell) -> None:
        cells = [cell for _, cell in model.cells_and_names()]
        self._tables = [table for cell in cells for table in (cell._cells, cell._params)]
        self._members = self._listed()
        # A buffer may be replaced at every step, and is looked up anew, so only its name counts.
        self._buffer_tables = [cell._buffers for cell in cells]
        self._buffer_count = sum(map(len, self._buffer_tables))

    def _listed(self) -> list[Any]:
        return [member for table in self._tables for member in table.values()]

    def has_changed(self) -> bool:
        members = self._listed()
        is_same = len(members) == len(self._members) and all(map(is_, members, self._members))
        return not is_same or sum(map(len, self._buffer_tables)) != self._buffer_count


def adopt_members(cell: nn.Cell, other: nn.Cell) -> None:
    """Gives a new Cell the attributes, Parameters and children of `other`, by the same paths.

    A path becomes a checkpoint key when an enclosing Cell renames its Parameters.
    """
    for table in ("_params", "_params_list", "_cells"):
        getattr(cell, table).update(getattr(other, table))
    cell._user_parameters.extend(other._user_parameters)
    for name, value in vars(other).items():
        vars(cell).setdefault(name, value)


def set_class(cell: nn.Cell, new_class: type) -> None:
    """All else stays: Parameters, hooks, flags, and every reference to the Cell."""
    if not has_own_construct(cell):
        vars(cell).pop("construct", None)
    object.__setattr__(cell, "__class__", new_class)
    object.__setattr__(cell, "_lazy_construct_sig", None)
    recomputed = getattr(cell, "_recompute_cell", None)
    if recomputed is None:
        return
    # It holds the old class's `construct`.
    if isinstance(recomputed, nn.Cell):
        renewed = recompute_generator(cell.construct)
    else:
        settings = {**inspect.getclosurevars(recomputed).nonlocals, "block": cell.construct}
        renewed = recompute_generator(use_reentrant=False, **settings)
    vars(cell)["_recompute_cell"] = renewed


def forget_graphs(changed: list[nn.Cell]) -> None:
    """Makes each Cell that is, or holds, one of these compile anew at its next call."""
    stale = set(map(id, changed))
    for cell in gc.get_objects():
        is_built_cell = issubclass(type(cell), nn.Cell) and "_create_time" in vars(cell)
        if is_built_cell and any(id(part) in stale for _, part in cell.cells_and_names()):
            vars(cell)["_create_time"] = time.time_ns()  # It is a part of each graph's key.
            cell.phase_cache.clear()
