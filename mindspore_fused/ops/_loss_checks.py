"""The argument checks that the losses share."""

from __future__ import annotations

from typing import Any

import mindspore as ms

from mindspore_fused._catalog.cross_entropy import REDUCTIONS
from mindspore_fused._runtime import is_eager, is_on_cpu, is_tracing, shape_check, staged
from mindspore_fused.ops import _checks as check

LABELS = (ms.int32, ms.int64)


def require_target(target: Any, dtypes: tuple[Any, ...], kinds: str) -> None:
    if not (isinstance(target, check.TENSORS) and target.dtype in dtypes):
        given = target.dtype if isinstance(target, check.TENSORS) else type(target).__name__
        raise TypeError(f"target must be a Tensor of {kinds}, not {given}")


def loss_settings(ignore_index: Any, reduction: Any, label_smoothing: Any) -> tuple[Any, ...]:
    """As a kernel takes them. Only one that reduces takes the last, which is 1 for a mean."""
    check.require_one_of("reduction", reduction, REDUCTIONS)
    ignored = check.count("ignore_index", ignore_index, -(2**63))
    if ignored >= 2**63:
        raise ValueError(f"ignore_index must fit in an int64, as {ignored} does not")
    settings = ignored, check.share("label_smoothing", label_smoothing)
    return settings if reduction == "none" else (*settings, int(reduction == "mean"))


@shape_check
def require_classes(name: str, classes: int) -> bool:
    if classes == 0:
        raise ValueError(f"{name} must have at least one class")
    return True


@staged
def require_labels_in_range(target: Any, classes: Any, ignore_index: int) -> bool:
    """Where that costs no wait for a device. Under autograd a kernel's own error may crash."""
    is_at_hand = is_eager() and is_on_cpu() and not is_tracing()
    if is_at_hand and target.dtype in LABELS and 0 not in target.shape:
        labels = target.asnumpy()
        wrong = labels[((labels < 0) | (labels >= classes)) & (labels != ignore_index)]
        if wrong.size:
            raise ValueError(
                f"target holds the label {wrong[0]}, which is neither in [0, {classes}) nor the "
                f"ignore_index, {ignore_index}"
            )
    return True
