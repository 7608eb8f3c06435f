"""Callbacks for `mindspore.Model.train`, schedules, and a private train step."""

from mindspore_fused.train._callbacks import EMACallback, LossMonitor
from mindspore_fused.train._evaluation import EmaEvalCallBack
from mindspore_fused.train._private_mechanisms import AdaGaussianRandom, AdaptiveClipping
from mindspore_fused.train._private_step import PrivateTrainOneStepCell
from mindspore_fused.train._schedules import CosineScheduler, PlainCosineScheduler

__all__ = [
    "AdaGaussianRandom",
    "AdaptiveClipping",
    "CosineScheduler",
    "EMACallback",
    "EmaEvalCallBack",
    "LossMonitor",
    "PlainCosineScheduler",
    "PrivateTrainOneStepCell",
]
