"""Stock's layer, fused or not."""

from __future__ import annotations

from typing import Any

import mindspore as ms
from case import HEADS, HIDDEN, WIDTH, Case, Step, weights
from mindspore import nn

import mindspore_fused as msf
from mindspore_fused._runtime.private_apis import Grad

_value_and_grads = Grad(get_all=True, get_by_list=True, sens_param=True, get_value=True)


class WithBackward(nn.Cell):
    def __init__(self, layer: nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self.layer, self.weights = layer, ms.ParameterTuple(layer.trainable_params())

    def construct(self, x: ms.Tensor, dy: ms.Tensor) -> Any:
        out, (dx, dweights) = _value_and_grads(self.layer, self.weights)(x, dy)
        return (out, *dx, *dweights)


def step(case: Case, threads: int, is_narrow: bool, mode: str, is_fused: bool = True) -> Step:
    """`mode` is "compiled", "eager" or "blocking"."""
    if mode == "blocking":
        ms.runtime.launch_blocking()
    ms.set_context(mode=ms.GRAPH_MODE if mode == "compiled" else ms.PYNATIVE_MODE)
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, HIDDEN, 0.0, "gelu", batch_first=True)
    for parameter, values in zip(layer.trainable_params(), weights()):
        parameter.set_data(ms.Tensor(values))
    if is_fused:
        msf.fuse(layer, compute_dtype=ms.bfloat16 if is_narrow else None)
    x, dy = map(ms.Tensor, case.input_and_gradient())
    if not case.backward:
        return lambda: [layer(x).asnumpy()]
    both = WithBackward(layer)
    return lambda: [tensor.asnumpy() for tensor in both(x, dy)]
