"""What staged code must know and do when its graph is compiled for an export."""

from __future__ import annotations

import sys
import traceback
from typing import Any

from mindspore import nn

from mindspore_fused._runtime.private_apis import compile_cell, graph_names_by_cell
from mindspore_fused._runtime.staging import is_eager, staged

# MindSpore starts a graph's name with its purpose.
_EXPORT, _ONNX_EXPORT = "export.", "export.onnx."


def _compilation() -> tuple[nn.Cell | None, str]:
    """The Cell that is being compiled, and its graph's name. Only MindSpore's stack holds them."""
    if not is_eager():
        for top in sys._current_frames().values():  # Branches are compiled on threads of their own.
            for frame, _ in traceback.walk_stack(top):
                if frame.f_code is compile_cell.__code__:
                    return frame.f_locals["obj"], frame.f_locals["phase"]
    return None, ""


@staged
def is_for_onnx() -> bool:
    return _compilation()[1].startswith(_ONNX_EXPORT)


class _GraphNames(set[str]):
    """A Cell's graphs. MindSpore frees all that it holds, and reuses those that it admits to."""

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) and not str(name).startswith(_EXPORT)

    def __reduce__(self) -> tuple[Any, ...]:
        return set, (list(self),)  # A pickled Cell must not need this class.


def never_reuse_export() -> None:
    """If a Cell is being exported, makes its later exports choose their backend anew.

    The graphs that it runs stay. A function needs nothing: MindSpore compiles each of its exports.
    """
    cell, name = _compilation()
    if cell is None or not name.startswith(_EXPORT) or isinstance(cell.compile_cache, _GraphNames):
        return
    vars(cell)["_compile_cache"] = graph_names_by_cell[id(cell)] = _GraphNames(cell.compile_cache)
