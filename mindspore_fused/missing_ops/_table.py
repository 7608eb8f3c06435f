"""Each op that may lack a CPU kernel: where its calls pass, its stand-in, and a call to try."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import numpy as np
from mindspore import Tensor, mint, ops

from mindspore_fused.missing_ops import _layers as layers
from mindspore_fused.missing_ops import _random as random
from mindspore_fused.missing_ops import _tensors as tensors

Function = Callable[..., Any]


class Entry(NamedTuple):
    name: str
    owner: Any
    attribute: str
    stand_in: Function
    example: Callable[[], Any]


def _primitive(name: str, stand_in: Function, *example: Any) -> Entry:
    """Its `__call__` is reached from every function and Cell, however they were imported."""
    return _calls_of(name, getattr(ops.auto_generate, name)(), stand_in, example)


def _implementation(name: str, stand_in: Function, *example: Any) -> Entry:
    """A primitive with settings has a twin that takes them as arguments, which functions call."""
    twin = getattr(ops.auto_generate.pyboost_inner_prim, f"{name}_impl")
    return _calls_of(name, twin, stand_in, example)


def _calls_of(name: str, op: Function, stand_in: Function, example: tuple[Any, ...]) -> Entry:
    def call(_: Any, *args: Any, **kwargs: Any) -> Any:
        return stand_in(*args, **kwargs)

    return Entry(name, type(op), "__call__", call, lambda: op(*example))


def _method(name: str, stand_in: Function, *example: Any) -> Entry:
    """One that is written in C++, and so calls no primitive from Python."""
    return Entry(
        f"Tensor.{name}", Tensor, name, stand_in, lambda: getattr(example[0], name)(*example[1:])
    )


def _overloaded(name: str, stand_in: Function, function: Function, *example: Any) -> Entry:
    """Likewise a function, which hands its arguments to a global of its module."""
    held = f"_{name}_instance"
    return Entry(name, ops.functional_overload, held, stand_in, lambda: function(*example))


def table() -> list[Entry]:
    x, row, image = (Tensor(np.ones(shape, np.float32)) for shape in ((2, 2), (2,), (1, 1, 2, 2)))
    indices, mask, seeds = Tensor([0, 1]), Tensor([True, False]), (Tensor(0), Tensor(0))
    return [
        # To load a model
        _primitive("Arange", tensors.arange, 0, 2, 1),
        _primitive("FillScalar", tensors.full, (2,), 1.0),
        *_fills_like(x),
        _primitive("InplaceZero", tensors.zero_, x),
        _primitive("InplaceFillScalar", tensors.fill_, x, 1.0),
        _method("fill_", tensors.fill_, x, 1.0),
        _primitive("InplaceNormal", random.normal_, x, 0.0, 1.0, *seeds),
        _primitive("InplaceUniform", random.uniform_, x, 0.0, 1.0, *seeds),
        _primitive("Randn", random.randn, (2,), *seeds),
        _primitive("RandExt", random.rand, (2,), *seeds),
        # To run and train it
        _primitive("Embedding", layers.embedding, indices, x),
        _primitive("Addmm", layers.addmm, x, x, x),
        _primitive("Conv2DExt", layers.conv2d, image, image),
        _overloaded("conv2d", layers.conv2d, mint.nn.functional.conv2d, image, image),
        _primitive("FuncDropoutExt", random.dropout, x, 0.5, True, False, *seeds),
        _primitive("LogSoftmaxExt", layers.log_softmax, x, 1),
        _primitive("LayerNormExt", layers.layer_norm, x, (2,), row, row),
        _implementation("rms_norm", layers.rms_norm, x, row, 1e-6),
        _primitive("LinalgVectorNorm", layers.vector_norm, x),
        _primitive("MSELossExt", layers.mse_loss, x, x),
        _overloaded("gelu", layers.gelu, mint.nn.functional.gelu, x),
        _primitive("Clone", tensors.clone, x),
        _method("clone", tensors.clone, x),
        _primitive("ConstantPadND", tensors.pad, x, (0, 1)),
        _implementation("stack_ext", tensors.stack, (x, x), 0),
        _primitive("TrilExt", tensors.tril, x),
        _primitive("Outer", tensors.outer, row, row),
        _implementation("one_hot_ext", tensors.one_hot, indices, 2, Tensor(1), Tensor(0), -1),
        _primitive("IndexSelect", tensors.index_select, x, 0, indices),
        _primitive("CumsumExt", tensors.cumsum, x, 0),
        _overloaded("repeat_interleave", tensors.repeat_interleave, mint.repeat_interleave, x, 2),
        # To generate
        _primitive("ArgMaxExt", tensors.argmax, x),
        _primitive("InplaceMaskedFillScalar", tensors.masked_fill_, x, mask, 1.0),
        _method("masked_fill_", tensors.masked_fill_, x, mask, 1.0),
        _method("scatter_", tensors.scatter_, row, 0, indices, row),
        _primitive("TopkExt", tensors.topk, x, 1),
        _primitive("SortExt", tensors.sort, x),
        _primitive("MultinomialExt", random.multinomial, x, 1, False, *seeds),
    ]


def _fills_like(x: Tensor) -> list[Entry]:
    entries = [
        _primitive("OnesLikeExt", lambda input, dtype=None: tensors.full_like(input, 1, dtype), x),
        _primitive("ZerosLikeExt", lambda input, dtype=None: tensors.full_like(input, 0, dtype), x),
    ]
    if hasattr(ops.auto_generate, "FullLike"):  # MindSpore 2.7 makes it of FillScalar.
        entries.append(_primitive("FullLike", tensors.full_like, x, 1.0))
    return entries
