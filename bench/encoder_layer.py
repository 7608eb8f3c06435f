"""Times a BERT-base encoder layer: ours, stock's in both modes, PyTorch's, and its products."""

from __future__ import annotations

import statistics
import time
from typing import Any, Callable

import mindspore as ms
import numpy as np
from mindspore import nn

import mindspore_fused as msf
from mindspore_fused._probes import relative_error
from mindspore_fused._runtime import machine
from mindspore_fused.benchmark import timing
from mindspore_fused.benchmark.torch_encoder_layer import encoder_layer
from mindspore_fused.benchmark.torch_side import TorchSide

SHAPE, HEADS, HIDDEN, ROUNDS = (2, 448, 768), 12, 3072, 9


class Products(nn.Cell):
    """The layer's four dense products, which are MindSpore's on both sides."""

    def __init__(self) -> None:
        super().__init__()
        sizes = [(768, 3 * 768), (768, 768), (768, HIDDEN), (HIDDEN, 768)]
        self.packed, *rest = (nn.Dense(*size, has_bias=False) for size in sizes)
        self.rest = nn.SequentialCell(rest)

    def construct(self, x: ms.Tensor) -> ms.Tensor:
        return self.rest(self.packed(x)[..., :768])


class Step(nn.Cell):
    def __init__(self, layer: nn.Cell, backward: bool) -> None:
        super().__init__(auto_prefix=False)
        self.layer, self.backward, self.weights = (
            layer,
            backward,
            ms.ParameterTuple(layer.trainable_params()),
        )

    def loss(self, x: ms.Tensor, dy: ms.Tensor) -> Any:
        out = self.layer(x)
        return (out * dy).sum(), out

    def construct(self, x: ms.Tensor, dy: ms.Tensor) -> Any:
        if not self.backward:
            return (self.layer(x),)
        (dx, dweights), (out,) = ms.grad(self.loss, 0, self.weights, has_aux=True)(x, dy)
        return (out, dx, *dweights)


def mindspore_side(layer: nn.Cell, mode: int, backward: bool, inputs: Any) -> Callable[[], Any]:
    step, tensors = Step(layer, backward), list(map(ms.Tensor, inputs))

    def run() -> tuple[float, list[np.ndarray]]:
        ms.set_context(mode=mode)
        start = time.perf_counter()
        results = [t.asnumpy() for t in step(*tensors)]
        return time.perf_counter() - start, results

    return run


def measure(torch: TorchSide, backward: bool) -> None:
    x, dy = np.random.default_rng(0).standard_normal((2, *SHAPE), np.float32)
    stock, ours = (
        owner.TransformerEncoderLayer(SHAPE[-1], HEADS, HIDDEN, 0.0, "gelu", batch_first=True)
        for owner in (nn, msf.nn)
    )
    weights = [p.asnumpy() for p in stock.trainable_params()]
    ms.load_param_into_net(ours, stock.parameters_dict())
    sets = [[x, *weights, *[dy] * backward]]
    torch.with_function(encoder_layer, {"heads": HEADS}, sets, backward=backward)
    want = torch.first_results()

    sides: dict[str, Callable[[], float]] = {"PyTorch": torch.seconds_per_call}
    for name, layer, mode in (
        ("fused, compiled", ours, ms.GRAPH_MODE),
        ("stock, compiled", stock, ms.GRAPH_MODE),
        ("stock, eager", stock, ms.PYNATIVE_MODE),
        ("products alone, compiled", Products(), ms.GRAPH_MODE),
    ):
        run = mindspore_side(layer, mode, backward, (x, dy))
        error = max(map(relative_error, run()[1], want)) if layer in (ours, stock) else 0
        if not error < 1e-3:
            raise SystemExit(f"{name} differs from PyTorch by {error:.1e}")
        sides[name] = lambda run=run: run()[0]
    rounds = [[timing.take_turn(side) for side in sides.values()] for _ in range(ROUNDS)]
    medians = dict(zip(sides, map(statistics.median, zip(*rounds))))
    print("With backward" if backward else "Forward")
    for name, median in medians.items():
        print(f"  {name:26}{1000 * median:7.0f} ms{median / medians['fused, compiled']:7.2f}x ours")


if __name__ == "__main__":
    with TorchSide(int(machine.describe()["threads"])) as torch_side:
        for with_backward in (False, True):
            measure(torch_side, with_backward)
