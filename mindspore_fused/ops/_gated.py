"""An activation that gates a second tensor, as in the MLP of a language model."""

from __future__ import annotations

from typing import Any, Callable

from mindspore import Tensor

from mindspore_fused._catalog import gated as declared
from mindspore_fused._catalog.dense import ACTIVATIONS
from mindspore_fused._runtime import (
    Bind,
    Choice,
    Kernel,
    between_kernels,
    choose,
    dispatch,
    leaf_for_rewriting,
    shape_check,
    staged,
)
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._activations import SILU, activated
from mindspore_fused.ops._numbers import as_number
from mindspore_fused.ops._operands import in_one_dtype
from mindspore_fused.ops._precision import cast, compute_dtype, is_empty
from mindspore_fused.ops._row_vendors import GATED_VENDORS, SWIGLU_VENDORS
from mindspore_fused.ops._slices import halves


@leaf_for_rewriting
def gated_activation(gate: Tensor, up: Tensor, activation: str = "silu") -> Tensor:
    """`activation(gate) * up`, for "silu", "gelu", "gelu_tanh" or "relu"."""
    op, code = _plan(gate, up, activation)
    check.require_shape("up", up.shape, gate.shape)
    gate, up = in_one_dtype(gate, up)
    return dispatch(op, _fallback, gate, up, code)


@leaf_for_rewriting
def swiglu(input: Tensor, dim: int = -1) -> Tensor:
    """`silu(a) * b`, for the halves `a` and `b` of `input` along `dim`."""
    op, axis = _swiglu_plan(input, dim)
    shape = input.shape
    _require_halves(shape[axis])
    if axis == -1:
        return dispatch(op, _swiglu_fallback, input)
    # Joined with all the axes after it, an axis still has the same two halves.
    outer, inner, width = shape[:axis], shape[axis + 1 :], 1
    for size in shape[axis:]:
        width *= size
    y = dispatch(op, _swiglu_fallback, between_kernels.reshape(input, (*outer, width)))
    return between_kernels.reshape(y, (*outer, shape[axis] // 2, *inner))


@staged
def _plan(gate: Any, up: Any, activation: Any) -> tuple[Choice, int]:
    check.require_float("gate", gate)
    check.require_float("up", up)
    if not (isinstance(activation, str) and activation in ACTIVATIONS):
        check.require_one_of("activation", activation, ACTIVATIONS)
    return choose(_GATED_ACTIVATION, (gate, up)), ACTIVATIONS.index(activation)


@staged
def _swiglu_plan(input: Any, dim: Any) -> tuple[Choice, int]:
    """The axis is counted from the end."""
    check.require_float("input", input)
    axis, rank = as_number(dim), len(input.shape)
    if type(axis) is not int:
        raise TypeError(f"dim must be a constant int, not {type(dim).__name__}")
    if input.shape == (-2,) and axis != -1:
        raise ValueError("dim must be -1 where a graph does not know the rank of input")
    if not -rank <= axis < rank:
        raise ValueError(f"dim is {axis}, but input has {rank} dimensions")
    return choose(_SWIGLU, (input,)), axis % rank - rank


@shape_check
def _require_halves(size: int) -> bool:
    if size % 2 != 0:
        raise ValueError(f"input must have an even size along dim, not {size}")
    return True


def _gradient(bind: Bind) -> Callable[..., Any]:
    grad = bind(_GATED_ACTIVATION_GRAD)

    def bprop(gate: Tensor, up: Tensor, activation: int, _out: Any, dout: Tensor) -> Any:
        dgate, dup = grad(gate, up, dout, activation)
        return dgate, dup, None

    return bprop


def _swiglu_gradient(bind: Bind) -> Callable[..., Any]:
    grad = bind(_SWIGLU_GRAD)

    def bprop(x: Tensor, _out: Any, dout: Tensor) -> Any:
        return (grad(x, dout),)

    return bprop


_GATED_ACTIVATION = Kernel(declared.GATED_ACTIVATION, _gradient, GATED_VENDORS)
_SWIGLU = Kernel(declared.SWIGLU, _swiglu_gradient, SWIGLU_VENDORS)
_GATED_ACTIVATION_GRAD = Kernel(declared.GATED_ACTIVATION_GRAD)
_SWIGLU_GRAD = Kernel(declared.SWIGLU_GRAD)


def _fallback(gate: Tensor, up: Tensor, activation: int) -> Tensor:
    if is_empty(gate):
        return gate
    dtype = compute_dtype(gate)
    return cast(activated(cast(gate, dtype), activation) * cast(up, dtype), gate.dtype)


def _swiglu_fallback(input: Tensor) -> Tensor:
    if is_empty(input):
        return input.reshape((*input.shape[:-1], input.shape[-1] // 2))
    gate, up = halves(cast(input, compute_dtype(input)))
    return cast(_fallback(gate, up, SILU), input.dtype)
