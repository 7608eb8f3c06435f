"""y = activation(gate) * up. SwiGLU is that with SiLU, on the two halves of one tensor."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from mindspore_fused._catalog._meaning import Array, Backward
from mindspore_fused._catalog._op import Case, Cases, Op, passes_over_memory
from mindspore_fused._catalog._sample import Sample, Samples
from mindspore_fused._catalog._signature import Float, Integer, Like, Shape, Signature
from mindspore_fused._catalog.dense import ACTIVATIONS, activate


def gated_activation(gate: Array, up: Array, activation: str = "silu") -> tuple[Array, Backward]:
    activated, through = activate(gate, activation)
    return activated * up, lambda dy: (through(dy * up), dy * activated)


def swiglu(x: Array, dim: int = -1) -> tuple[Array, Backward]:
    gate, up = np.split(x, 2, dim)
    y, of_halves = gated_activation(gate, up)
    return y, lambda dy: (np.concatenate(of_halves(dy), dim),)


def _gradients(gate: Array, up: Array, dy: Array, activation: int) -> dict[str, Array]:
    dgate, dup = gated_activation(gate, up, ACTIVATIONS[activation])[1](dy)
    return {"dgate": dgate, "dup": dup}


_TWO = {"gate": Float("*rows cols"), "up": Like("gate")}
_ACTIVATION = Integer(*range(len(ACTIVATIONS)))
GATED_ACTIVATION = Signature(
    "GatedActivation",
    {**_TWO, "activation": _ACTIVATION},
    {"y": Like("gate")},
    lambda gate, up, activation: {"y": gated_activation(gate, up, ACTIVATIONS[activation])[0]},
)
GATED_ACTIVATION_GRAD = Signature(
    "GatedActivationGrad",
    {**_TWO, "dy": Like("gate"), "activation": _ACTIVATION},
    {"dgate": Like("gate"), "dup": Like("gate")},
    _gradients,
)

_WHOLE, _HALF = Float("*rows both"), Like("input", "*rows cols")
SWIGLU = Signature("Swiglu", {"input": _WHOLE}, {"y": _HALF}, lambda input: {"y": swiglu(input)[0]})
SWIGLU_GRAD = Signature(
    "SwigluGrad",
    {"input": _WHOLE, "dy": _HALF},
    {"dx": Like("input")},
    lambda input, dy: {"dx": swiglu(input)[1](dy)[0]},
)


def _of_two(shape: Shape, activation: str = "silu") -> Sample:
    kernels, code = (GATED_ACTIVATION, GATED_ACTIVATION_GRAD), ACTIVATIONS.index(activation)
    return Sample(*kernels, rows=shape[:-1], cols=shape[-1], activation=code)


def _of_halves(shape: Shape, dim: int = -1) -> Sample:
    """`shape` is that of the result, and `dim` its last axis."""
    return Sample(SWIGLU, SWIGLU_GRAD, rows=shape[:-1], cols=shape[-1], both=2 * shape[-1])


def _of_shapes(*shapes: Shape) -> list[Sample]:
    return [make(shape) for make in (_of_two, _of_halves) for shape in shapes]


SAMPLES = Samples(
    [*(_of_two((5, 776), name) for name in ACTIVATIONS), _of_halves((5, 776)), _of_halves((5, 7))],
    edges=_of_shapes((0, 8), (3, 0), (1, 1), (3, 7), (2, 4096), (2, 4097), (3, 8200), (300, 24)),
    large=_of_shapes((4100, 264)),
    huge=[_of_two((2**21 + 8, 1024)).but(GATED_ACTIVATION), _of_halves((2**21 + 8, 512))],
)


def _cases(*checks: Case) -> Cases:
    timed = [Case((2048, 1536))], [Case((512, 768))], [Case((16384, 4096))]
    return Cases(range(1, 9), *timed, checks)


def _stock(ms: Any) -> Callable[..., Any]:
    silu = ms.ops.silu

    def gated_activation(gate: Any, up: Any) -> Any:
        return silu(gate) * up

    return gated_activation


def _stock_swiglu(ms: Any) -> Callable[..., Any]:
    """Spelled out, because only Ascend has stock's op."""
    gated, chunk = _stock(ms), ms.ops.chunk

    def swiglu(x: Any) -> Any:
        gate, up = chunk(x, 2, -1)
        return gated(gate, up)

    return swiglu


def _pytorch(torch: Any) -> Callable[..., Any]:
    return lambda gate, up: torch.nn.functional.silu(gate) * up


def _pytorch_swiglu(torch: Any) -> Callable[..., Any]:
    return lambda x: _pytorch(torch)(*x.chunk(2, -1))


OPS = [
    Op(
        "gated_activation",
        _of_two,
        gated_activation,
        passes_over_memory(3, backward=5),
        _cases(Case((37, 1000)), Case((37, 101), {"activation": "gelu_tanh"})),
        stock=_stock,
        pytorch=_pytorch,
    ),
    Op(
        "swiglu",
        _of_halves,
        swiglu,
        passes_over_memory(1.5, backward=2.5),
        _cases(Case((37, 1000), {"dim": 1})),
        stock=_stock_swiglu,
        pytorch=_pytorch_swiglu,
    ),
]
