"""Finds the Cells that will still fail on CPU, because MindSpore lacks a kernel that they call."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import mindspore as ms
import numpy as np
from mindspore import Tensor, mint, nn, ops

from mindspore_fused._runtime import is_on_cpu, runs_eagerly
from mindspore_fused.fusion._change import class_name
from mindspore_fused.fusion.mindone import MODEL, is_whole_model

F = mint.nn.functional
_IN_BFLOAT16 = (
    "few of MindSpore's CPU ops take bfloat16. Load it in float32, and fuse it with "
    "compute_dtype=ms.bfloat16"
)


class _Gap(NamedTuple):
    op: str
    call: Callable[[], Any]
    cure: str = "Call msf.add_missing_cpu_ops() first"


def _ones(*shape: int) -> Tensor:
    return Tensor(np.ones(shape, np.float32))


def _without_stand_in(name: str, call: Callable[[], Any], twin: str) -> tuple[str, _Gap]:
    return class_name(getattr(mint.nn, name)), _Gap(name, call, f"Use mindspore.nn.{twin} instead")


def _convolution(axes: int) -> Callable[[], Any]:
    return lambda: getattr(F, f"conv{axes}d")(*[_ones(*[1] * (axes + 2))] * 2)


def _dropout() -> Any:
    """The primitive, because the function would advance the user's generator."""
    return ops.auto_generate.func_dropout_ext_op(_ones(1), 0.5, True, False, Tensor(0), Tensor(0))


# By the name of a class or of one of its bases.
_GAPS = {
    class_name(mint.nn.Embedding): _Gap("Embedding", lambda: F.embedding(Tensor([0]), _ones(1, 1))),
    class_name(mint.nn.Conv2d): _Gap("Conv2d", _convolution(2)),
    class_name(mint.nn.Dropout): _Gap("Dropout, in training,", _dropout),
    class_name(mint.nn.CrossEntropyLoss): _Gap("log_softmax", lambda: F.log_softmax(_ones(1), 0)),
    "mindone.transformers.mindspore_utils.Conv1D": _Gap(
        "addmm", lambda: mint.addmm(*[_ones(1, 1)] * 3)
    ),
    MODEL: _Gap("arange", lambda: mint.arange(1)),
} | dict(
    [
        _without_stand_in("Conv1d", _convolution(1), "Conv1d"),
        _without_stand_in("Conv3d", _convolution(3), "Conv3d"),
        _without_stand_in("GroupNorm", lambda: F.group_norm(_ones(1, 2, 2), 1), "GroupNorm"),
        *[
            _without_stand_in(name, lambda: F.batch_norm(_ones(2, 1), *[_ones(1)] * 4), name)
            for name in ("BatchNorm1d", "BatchNorm2d", "BatchNorm3d")
        ],
    ]
)


def gaps_in(cells: list[tuple[str, nn.Cell]]) -> dict[str, str]:
    """For each such Cell, the op and the cure."""
    if not is_on_cpu():
        return {}
    runs: dict[_Gap, bool] = {}
    found = {}
    for name, cell in cells:
        gap = next(filter(None, (_GAPS.get(class_name(base)) for base in type(cell).__mro__)), None)
        if gap and gap not in runs:
            runs[gap] = runs_eagerly(gap.call)
        if gap and not runs[gap]:
            found[name] = f"mint's {gap.op} has no CPU kernel. {gap.cure}"
    model = cells[0][1]
    if is_whole_model(model) and model.dtype == ms.bfloat16:
        found[""] = _IN_BFLOAT16
    return found
