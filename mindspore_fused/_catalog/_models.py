"""The shapes of well-known models' parameters, on which the ops on lists are timed."""

from __future__ import annotations

from mindspore_fused._catalog._signature import Shape


def _convolution(outputs: int, inputs: int, size: int) -> list[Shape]:
    """With its BatchNorm."""
    return [(outputs, inputs, size, size), (outputs,), (outputs,)]


def _resnet18() -> list[Shape]:
    shapes, channels = _convolution(64, 3, 7), 64
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        shapes += _convolution(width, channels, 3) + _convolution(width, width, 3)
        shapes += _convolution(width, channels, 1) if width != channels else []
        channels = width
    return [*shapes, (1000, channels), (1000,)]


def _resnet50() -> list[Shape]:
    shapes, channels = _convolution(64, 3, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += _convolution(width, channels, 1) + _convolution(width, width, 3)
            shapes += _convolution(4 * width, width, 1)
            shapes += _convolution(4 * width, channels, 1) if block == 0 else []
            channels = 4 * width
    return [*shapes, (1000, channels), (1000,)]


def _bert_large() -> list[Shape]:
    def dense(outputs: int, inputs: int) -> list[Shape]:
        return [(outputs, inputs), (outputs,)]

    norm: list[Shape] = [(1024,)] * 2
    layer = dense(1024, 1024) * 4 + norm + dense(4096, 1024) + dense(1024, 4096) + norm
    return [(30522, 1024), (512, 1024), (2, 1024), *norm, *layer * 24, *dense(1024, 1024)]


MODELS = {"resnet18": _resnet18, "resnet50": _resnet50, "bert-large": _bert_large}
