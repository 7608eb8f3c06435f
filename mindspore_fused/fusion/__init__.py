"""Puts the fused ops into a model that already exists."""

from mindspore_fused.fusion._fuse import fuse
from mindspore_fused.fusion._rules import register_fusion

__all__ = ["fuse", "register_fusion"]
