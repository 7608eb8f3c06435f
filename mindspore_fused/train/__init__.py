"""Callbacks for `mindspore.Model.train`, and schedules."""

from mindspore_fused.train._callbacks import EMACallback, LossMonitor
from mindspore_fused.train._evaluation import EmaEvalCallBack
from mindspore_fused.train._schedules import CosineScheduler, PlainCosineScheduler

__all__ = [
    "CosineScheduler",
    "EMACallback",
    "EmaEvalCallBack",
    "LossMonitor",
    "PlainCosineScheduler",
]
