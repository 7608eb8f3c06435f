"""The shapes of well-known models' parameters, on which the ops on lists are timed."""

from __future__ import annotations

from mindspore_fused._catalog._signature import Shape


def _resnet50() -> list[Shape]:
    def convolution(outputs: int, inputs: int, size: int) -> list[Shape]:
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]

    shapes, channels = convolution(64, 3, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += convolution(width, channels, 1) + convolution(width, width, 3)
            shapes += convolution(4 * width, width, 1)
            shapes += convolution(4 * width, channels, 1) if block == 0 else []
            channels = 4 * width
    return [*shapes, (1000, channels), (1000,)]


def _bert_large() -> list[Shape]:
    def dense(outputs: int, inputs: int) -> list[Shape]:
        return [(outputs, inputs), (outputs,)]

    norm: list[Shape] = [(1024,)] * 2
    layer = dense(1024, 1024) * 4 + norm + dense(4096, 1024) + dense(1024, 4096) + norm
    return [(30522, 1024), (512, 1024), (2, 1024), *norm, *layer * 24, *dense(1024, 1024)]


MODELS = {"resnet50": _resnet50, "bert-large": _bert_large}
