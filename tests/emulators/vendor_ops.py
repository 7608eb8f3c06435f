"""Stand-ins for the ops that only Ascend has, on CPU. They refuse what the manuals of CANN and
MindSpore rule out, and give what those promise and no more."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import mindspore as ms
import numpy as np
from mindspore import mint, ops

from mindspore_fused._catalog.rotary import turned
from mindspore_fused._runtime import devices, staged
from mindspore_fused._runtime.libraries import Unavailable

calls = []  # A graph's are noted when it is compiled.


@staged
def _check_layer_norm(x, weight, bias):
    assert 1 <= len(x.shape) <= 8
    assert weight.dtype == bias.dtype
    assert weight.dtype in (x.dtype, ms.float32)
    calls.append("layer_norm")


def layer_norm(x, shape, weight, bias, eps):
    _check_layer_norm(x, weight, bias)
    centered = x.float() - x.float().mean(-1, True)
    z = centered / ops.sqrt((centered * centered).mean(-1, True) + eps)
    return (z * weight.float() + bias.float()).astype(x.dtype)


@staged
def _note_gelu(x):
    calls.append("gelu")


def gelu(x, *, approximate):
    _note_gelu(x)
    return ops.gelu(x.float(), approximate).astype(x.dtype)


@staged
def _check_alike(name, x, *others):
    assert x.dtype in (ms.float32, ms.float16, ms.bfloat16)
    assert all(other.dtype == x.dtype for other in others)
    calls.append(name)


def rms_norm(x, gamma, epsilon):
    _check_alike("rms_norm", x, gamma)
    rstd = 1 / ops.sqrt((x.float() * x.float()).mean(-1, True) + epsilon)
    return (x.float() * rstd * gamma.float()).astype(x.dtype), ops.stop_gradient(rstd)


def swiglu(x, dim):
    _check_alike("swiglu", x)
    gate, up = ops.chunk(x.float(), 2, dim)
    return (gate * ops.sigmoid(gate) * up).astype(x.dtype)


@staged
def _turning_matrix(x, mode):
    assert x.shape[3] < 896
    return ms.Tensor(turned(np.eye(x.shape[3], dtype=np.float32), mode))


def rotary_position_embedding(x, cos, sin, mode):
    _check_alike("rotary_position_embedding", x, cos, sin)
    cos, sin = ops.stop_gradient(cos.float()), ops.stop_gradient(sin.float())
    y = x.float() * cos + ops.matmul(x.float(), _turning_matrix(x, mode)) * sin
    return y.astype(x.dtype)


@staged
def _check_flash(q, k, mask, heads, next_tokens, mode):
    """On (B, N, S, D). Returns what is blocked whatever the mask says."""
    (batch, _, queries, size), keys = q.shape, k.shape[2]
    assert q.dtype in (ms.float16, ms.bfloat16)
    assert q.shape[1] == heads <= 256
    assert size % 16 == 0
    calls.append(f"flash_attention_score {mode}")
    if mode == 0:
        scores = (queries, keys)
        assert mask is None or mask.shape in (scores, (batch, 1, *scores), (batch, heads, *scores))
    else:
        assert mask.shape == (2048, 2048)
    diagonal = {0: keys if mask is None else min(next_tokens, keys), 2: 0, 3: keys - queries}[mode]
    return ms.Tensor(~np.tri(queries, keys, diagonal, bool))


def flash_attention_score(
    q, k, v, heads, *, attn_mask, scalar_value, next_tokens, input_layout, sparse_mode
):
    shape, dtype = q.shape, q.dtype
    if input_layout == "SBH":
        q, k, v = [t.reshape((*t.shape[:2], -1, shape[2] // heads)) for t in (q, k, v)]
    order = {"BNSD": (0, 1, 2, 3), "BSND": (0, 2, 1, 3), "SBH": (1, 2, 0, 3)}[input_layout]
    q, k, v = [t.float().transpose(order) for t in (q, k, v)]
    blocked = _check_flash(q.astype(dtype), k, attn_mask, heads, next_tokens, sparse_mode)
    if attn_mask is not None:
        whole = attn_mask if sparse_mode == 0 else ops.logical_and(attn_mask[0, 1], blocked)
        blocked = ops.logical_or(blocked, whole)
    k, v = [ops.repeat_elements(t, heads // k.shape[1], 1) for t in (k, v)]
    scores = ops.bmm(q, k.swapaxes(2, 3)) * scalar_value
    # A row that is all blocked is undefined, so here it is 0 / 0.
    weights = ops.exp(scores) * ops.logical_not(blocked).float()
    out = ops.bmm(weights / weights.sum(-1, keepdims=True), v)
    back = (2, 0, 1, 3) if input_layout == "SBH" else order
    return out.transpose(back).reshape(shape).astype(dtype)


@contextmanager
def as_if_on(device, target=None, stand_ins=True):
    """Makes the package take this CPU for `device`, with the kernels of `target` or with none."""
    backend = target.backend if target else Unavailable("nothing was built for this test")
    calls.clear()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(devices, "current_device", return_value=device))
        stack.enter_context(mock.patch.dict(devices.loaded, {device: backend}))
        if stand_ins:
            stack.enter_context(
                mock.patch.multiple(mint.nn.functional, layer_norm=layer_norm, gelu=gelu)
            )
            for op in (flash_attention_score, rms_norm, swiglu, rotary_position_embedding):
                stack.enter_context(mock.patch.object(ops, op.__name__, op))
        yield
