"""A dense layer, with its bias and activation."""

from __future__ import annotations

from typing import Any, Callable

from mindspore import Tensor, ops

from mindspore_fused._catalog import dense as declared
from mindspore_fused._runtime import (
    Bind,
    Choice,
    Kernel,
    Vendor,
    choose,
    dispatch,
    is_constant,
    leaf_for_rewriting,
    shape_check,
    staged,
    without_amp,
)
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops import _dense_second_order as second_order
from mindspore_fused.ops._dense_fallback import activated_fallback, dense_fallback
from mindspore_fused.ops._precision import has_rank


@leaf_for_rewriting
def dense(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    compute_dtype: Any = None,
) -> Tensor:
    """`activation(input @ weight.T + bias)`, in the dtype of `input`.

    `activation` is None, "gelu", "gelu_tanh", "relu" or "silu". `compute_dtype=ms.bfloat16` rounds
    both factors, and adds up in float32.
    """
    op, code, narrow = _plan(input, weight, bias, activation, compute_dtype)
    check.require_last_axis("input", input.shape)
    _require_matrix_or_vector(weight.shape)
    check.require_product(input.shape, weight.shape)
    is_vector = has_rank(weight, 1)
    matrix = weight.reshape(1, weight.shape[0]) if is_vector else weight
    if bias is not None:
        if has_rank(bias, 0):
            bias = without_amp(ops.broadcast_to, bias, matrix.shape[:1])
        check.require_shape("bias", bias.shape, matrix.shape[:1])
    if activation is None:
        y = dispatch(op, dense_fallback, input, matrix, bias, narrow)
    else:
        y = dispatch(op, activated_fallback, input, matrix, bias, code, narrow)[0]
    return y.reshape(input.shape[:-1]) if is_vector else y


@staged
def _plan(
    input: Any, weight: Any, bias: Any, activation: Any, compute_dtype: Any
) -> tuple[Choice, int, int]:
    check.require_float("input", input)
    check.require_float("weight", weight)
    check.require_optional_float("bias", bias)
    check.require_one_of("activation", activation, (None, *declared.ACTIVATIONS))
    is_narrow = check.is_narrow(compute_dtype)
    kernel = _DENSE if activation is None else _ACTIVATED_DENSE
    code = -1 if activation is None else declared.ACTIVATIONS.index(activation)
    return choose(kernel, (input, weight, bias), is_narrow), code, int(is_narrow)


@shape_check
def _require_matrix_or_vector(weight: check.Shape) -> bool:
    if len(weight) != 1 and len(weight) != 2:
        raise ValueError(f"weight must be (outputs, inputs) or (inputs,), but has shape {weight}")
    return True


def _backward(bind: Bind) -> Callable[..., Any]:
    input_grad, weight_grad, bias_grad = bind(_INPUT_GRAD), bind(_WEIGHT_GRAD), bind(_BIAS_GRAD)

    def backward(x: Tensor, weight: Tensor, bias: Any, dz: Tensor, narrow: int) -> Any:
        dbias = None if bias is None or is_constant(bias) else bias_grad(dz, bias)[0]
        dweight = None if is_constant(weight) else weight_grad(x, weight, dz, narrow)
        dx = None if is_constant(x) else input_grad(x, weight, dz, narrow)
        return dx, dweight, dbias

    return backward


def _gradient(bind: Bind) -> Callable[..., Any]:
    backward = _backward(bind)

    def bprop(x: Tensor, weight: Tensor, bias: Any, narrow: int, _out: Any, dout: Tensor) -> Any:
        dx, dweight, dbias = backward(x, weight, bias, dout, narrow)
        return dx, dweight, dbias, None

    return bprop


def _activated_gradient(bind: Bind) -> Callable[..., Any]:
    backward, activation_grad = _backward(bind), bind(_ACTIVATION_GRAD)

    def bprop(
        x: Tensor, weight: Tensor, bias: Any, activation: int, narrow: int, out: Any, dout: Any
    ) -> Any:
        dz = activation_grad(out[1], dout[0], activation)
        if dout[1] is not None:  # Only a second derivative has a gradient for z.
            dz = dz + dout[1]
        dx, dweight, dbias = backward(x, weight, bias, dz, narrow)
        return dx, dweight, dbias, None, None

    return bprop


_COMPOSED = "MindSpore's product, followed by the bias and the activation"
_DENSE = Kernel(declared.DENSE, _gradient, stand_in=Vendor(_COMPOSED, dense_fallback))
_ACTIVATED_DENSE = Kernel(
    declared.ACTIVATED_DENSE, _activated_gradient, stand_in=Vendor(_COMPOSED, activated_fallback)
)
_ACTIVATION_GRAD = Kernel(declared.ACTIVATION_GRAD, lambda _: second_order.of_activation_grad)
_INPUT_GRAD = Kernel(declared.DENSE_INPUT_GRAD, lambda _: second_order.of_input_grad)
_WEIGHT_GRAD = Kernel(declared.DENSE_WEIGHT_GRAD, lambda _: second_order.of_weight_grad)
_BIAS_GRAD = Kernel(declared.DENSE_BIAS_GRAD, lambda _: second_order.of_bias_grad)
