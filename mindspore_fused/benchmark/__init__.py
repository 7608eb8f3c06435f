"""Times callables beside each other, and shows where a call spends its time."""

from mindspore_fused.benchmark._compare import compare
from mindspore_fused.benchmark._profile import profile

__all__ = ["compare", "profile"]
