"""Cross-entropy as a Cell."""

from __future__ import annotations

from mindspore import Tensor, nn

from mindspore_fused import ops
from mindspore_fused._runtime import leaf_for_rewriting
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._loss_checks import loss_settings


@leaf_for_rewriting
class CrossEntropyLoss(nn.CrossEntropyLoss):
    """`ops.cross_entropy` with these settings."""

    def __init__(
        self,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        check.require_optional_float("weight", weight)
        ignore_index, label_smoothing = loss_settings(ignore_index, reduction, label_smoothing)[:2]
        super().__init__(None, ignore_index, reduction, label_smoothing)
        self.weight = weight  # Stock's constructor refuses bfloat16.

    def construct(self, logits: Tensor, labels: Tensor) -> Tensor:
        return ops.cross_entropy(
            logits, labels, self.weight, self.ignore_index, self.reduction, self.label_smoothing
        )
