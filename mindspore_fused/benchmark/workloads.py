"""What is measured: each op's inputs, right results, and bytes or FLOPs. NumPy only."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mindspore_fused import _reference as reference
from mindspore_fused._probes import TOLERANCE, exact_in_16_bits, relative_error

Shape = tuple[int, ...]

LIST_OPS = ("ema_update", "lars_update", "clip_by_global_norm")
OPS = (*LIST_OPS, "layer_norm", "residual_layer_norm", "gelu", "bias_gelu", "attention")
DTYPES = ("float32", "float16", "bfloat16")

# The settings of the updates. Each step is large enough for a check to see.
DECAY, RATE, MOMENTUM, WEIGHT_DECAY, COEFFICIENT = 0.75, 0.5, 0.5, 0.1, 0.25


def resnet50_shapes() -> list[Shape]:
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


@dataclass(frozen=True)
class Workload:
    op: str
    # For an op on lists: (tensors, values in each), or () for ResNet-50's parameters.
    shape: Shape
    dtype: str = "float32"
    backward: bool = False
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        ranks = (0, 2) if self.op in LIST_OPS else (4,) if self.op == "attention" else range(1, 9)
        if len(self.shape) not in ranks or 0 in self.shape:
            raise ValueError(f"{self.op} cannot take the shape {self.shape}")

    @property
    def name(self) -> str:
        shape = "x".join(map(str, self.shape)) or "resnet50"
        options = [key if value is True else str(value) for key, value in self.options.items()]
        dtype = [self.dtype] * (self.dtype != "float32")
        return " ".join([self.op, shape, *options, *dtype, *["+backward"] * self.backward])

    @property
    def is_update(self) -> bool:
        return self.op in ("ema_update", "lars_update")

    def _list_shapes(self) -> list[Shape]:
        return [self.shape[1:]] * self.shape[0] if self.shape else resnet50_shapes()

    def inputs(self, seed: int) -> list[Any]:
        """The op's arguments, with values that its dtype holds, then the gradient of its output."""
        rng, x, row = np.random.default_rng(seed), self.shape, self.shape[-1:]

        def normal(shape: Shape) -> np.ndarray:
            values = rng.standard_normal(shape, np.float32)
            return values if self.dtype == "float32" else exact_in_16_bits(values)

        if self.op in LIST_OPS:
            lists = {"ema_update": 2, "lars_update": 3}.get(self.op, 1)
            return [[normal(shape) for shape in self._list_shapes()] for _ in range(lists)]
        shapes = {
            "layer_norm": [x, row, row],
            "residual_layer_norm": [x, x, row, row],
            "gelu": [x],
            "bias_gelu": [x, row],
            "attention": [x, x, x],
        }[self.op]
        return [normal(shape) for shape in shapes + [x] * self.backward]

    def expected(self, inputs: list[Any], calls: int) -> list[np.ndarray]:
        """The result and any gradients. For an update, its first list after `calls` calls."""
        if self.op in LIST_OPS:
            lists = [[t.astype(np.float64) for t in tensors] for tensors in inputs]
            if not self.is_update:
                return reference.clip_by_global_norm(lists[0])
            return [_updated(calls, *tensors) for tensors in zip(*lists)]
        args = [t.astype(np.float64) for t in inputs[: len(inputs) - self.backward]]
        if self.op == "residual_layer_norm":
            args = [args[0] + args[1], *args[2:]]
        function = getattr(reference, self.op.removeprefix("residual_").removeprefix("bias_"))
        out, backward = function(*args, **self.options)
        grads = [g for g in backward(inputs[-1]) if g is not None] if self.backward else []
        return [out, *grads[: self.op == "residual_layer_norm"], *grads]

    def work(self) -> tuple[float, str]:
        """The least that one call must move or compute, in "GB" or "GFLOP"."""
        if self.op == "attention":
            length = self.shape[self.options.get("layout", "BHSD").index("S")]
            products = (7 if self.backward else 2) / (2 if self.options.get("causal") else 1)
            return 2 * products * math.prod(self.shape) * length / 1e9, "GFLOP"
        shapes = self._list_shapes() if self.op in LIST_OPS else [self.shape]
        passes = {"ema_update": 3, "lars_update": 5, "residual_layer_norm": 4}.get(self.op, 2)
        size = sum(map(math.prod, shapes)) * (4 if self.dtype == "float32" else 2)
        return (passes + 3 * self.backward) * size / 1e9, "GB"

    def fault(self, got: list[np.ndarray], expected: list[np.ndarray]) -> str | None:
        """How the results differ from the right ones, if they do."""
        if [g.shape for g in got] != [e.shape for e in expected]:
            return "wrong shapes"
        error = np.max(list(map(relative_error, got, expected)))
        return None if error <= TOLERANCE[self.dtype] else f"off by {error:.1e}"


def _updated(calls: int, target: Any, source: Any, velocity: Any = None) -> np.ndarray:
    settings: Any = {"momentum": MOMENTUM, "weight_decay": WEIGHT_DECAY, "coefficient": COEFFICIENT}
    for _ in range(calls):
        if velocity is None:
            target = reference.ema(target, source, DECAY)
        else:
            target, velocity = reference.lars(target, source, velocity, RATE, **settings)
    return np.asarray(target)


def with_backward(forward: list[Workload]) -> list[Workload]:
    """Each workload, then itself with gradients if its op has a backward kernel."""
    return [
        replace(workload, backward=backward)
        for workload in forward
        for backward in [False] + [True] * (workload.op not in LIST_OPS)
    ]


STANDARD = with_backward(
    [
        *(Workload(op, ()) for op in LIST_OPS),
        Workload("layer_norm", (3584, 768)),
        Workload("layer_norm", (512, 8192)),
        Workload("residual_layer_norm", (3584, 768)),
        Workload("gelu", (3584, 3072)),
        Workload("bias_gelu", (3584, 3072)),
        Workload("attention", (2, 12, 448, 64)),
        Workload("attention", (1, 64, 512, 64)),
    ]
)

QUICK = [
    *(Workload(op, (16, 65536)) for op in LIST_OPS),
    *(Workload(op, (512, 768), backward=True) for op in OPS[3:-1]),
    Workload("attention", (1, 8, 256, 64), backward=True),
]

# Small and ragged, with every option: for checking, not for timing.
CHECKS = [
    workload
    for dtype in DTYPES
    for workload in (
        *(Workload(op, (5, 33001), dtype) for op in LIST_OPS),
        *(Workload(op, (37, width), dtype, True) for op in OPS[3:-1] for width in (100, 8200)),
        Workload("bias_gelu", (37, 768), dtype, True, {"approximate": "tanh"}),
        Workload("attention", (2, 2, 150, 64), dtype, True),
        Workload("attention", (1, 150, 2, 128), dtype, True, {"layout": "BSHD", "causal": True}),
        Workload("attention", (70, 2, 2, 24), dtype, True, {"layout": "SBHD"}),
    )
]
