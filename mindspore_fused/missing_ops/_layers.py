"""Stand-ins for the layers of a model. Each has its primitive's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mindspore import Tensor, ops


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
) -> Tensor:
    if max_norm is not None or scale_grad_by_freq:
        raise NotImplementedError("the CPU stand-in has neither max_norm nor scale_grad_by_freq")
    count, indices = weight.shape[0], input.asnumpy()
    if (outside := indices[(indices < 0) | (indices >= count)]).size:
        raise IndexError(f"index {outside[0]} is outside an embedding of {count} rows")
    rows = ops.gather(weight, input, 0)
    if padding_idx is None or not (is_padding := indices == padding_idx % count).any():
        return rows
    return ops.select(Tensor(is_padding[..., None]), ops.stop_gradient(rows), rows)


def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    product = ops.mm(mat1, mat2) if alpha == 1 else ops.mm(mat1, mat2) * alpha
    return product if beta == 0 else product + (input if beta == 1 else input * beta)


def _pair(value: int | Sequence[int]) -> tuple[int, ...]:
    return (value, value) if isinstance(value, int) else (*value, *value)[:2]


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    if isinstance(padding, str):
        raise NotImplementedError(f"the CPU stand-in takes numbers for padding, not {padding!r}")
    if input.ndim == 3:
        return conv2d(input[None], weight, bias, stride, padding, dilation, groups)[0]
    return ops.conv2d(
        input, weight, bias, _pair(stride), "pad", _pair(padding), _pair(dilation), groups
    )


def log_softmax(input: Tensor, dim: int | None = None, dtype: Any = None) -> Tensor:
    """Spelled out, because the CPU's LogSoftmax takes only float32."""
    dim = int(input.ndim not in (0, 1, 3)) if dim is None else dim
    x = input.float()
    shifted = x - ops.stop_gradient(x).amax(dim, True)
    return (shifted - shifted.exp().sum(dim, keepdim=True).log()).astype(dtype or input.dtype)


def layer_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor, bias: Tensor, eps: float = 1e-5
) -> tuple[Tensor, Tensor, Tensor]:
    """Spelled out, because the eager gradient of `ops.LayerNorm` can fail."""
    x, axes = input.float(), tuple(range(-len(normalized_shape), 0))
    mean = ops.mean(x, axes, True)
    y, rstd = rms_norm(x - mean, weight, eps)
    return (y + bias.float()).astype(input.dtype), mean, rstd


def rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    wide, axes = x.float(), tuple(range(-gamma.ndim, 0))
    rstd = ops.rsqrt(ops.mean(wide * wide, axes, True) + epsilon)
    return (wide * rstd * gamma.float()).astype(x.dtype), rstd


def vector_norm(
    x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    sizes, axes = x.float().abs(), dim if dim is not None else tuple(range(x.ndim))
    if ord == 0:
        return (sizes != 0).sum(axes, keepdim=keepdim).astype(dtype or x.dtype)
    total = (sizes**ord).sum(axes, keepdim=keepdim)
    is_zero = total == 0  # The root's gradient is infinite there.
    return ((total + is_zero) ** (1 / ord) * ~is_zero).astype(dtype or x.dtype)


def mse_loss(input: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    return ops.mse_loss(input, target, reduction)


def gelu(input: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return ops.GeLU()(input)
    if approximate != "none":
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return input * 0.5 * (1 + ops.erf(input * 0.5**0.5))
