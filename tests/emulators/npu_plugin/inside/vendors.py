"""Under "auto", CANN's fused ops get the work. They compute nothing here: only the route shows."""

import mindspore as ms
import numpy as np
import pytest

import mindspore_fused as msf
from tests.emulators.npu_plugin import device as npu
from tests.numeric import normal

RNG = np.random.default_rng(0)
FLASH = {"aclnnFlashAttentionScore", "aclnnFlashAttentionScoreGrad"}


def operators_run(compiled, op, shapes, dtypes):
    """For `op` and its gradients."""
    inputs = [normal(RNG, *pair) for pair in zip(shapes, dtypes)]
    both = ms.value_and_grad(op, tuple(range(len(inputs))))

    @compiled
    def step(*inputs):
        return both(*inputs)

    with msf.use_backend("auto"), npu.events() as events:
        y, grads = step(*inputs)
    grads = grads if isinstance(grads, tuple) else (grads,)
    assert [(t.shape, t.dtype) for t in (y, *grads)] == [
        (t.shape, t.dtype) for t in (inputs[0], *inputs)
    ]
    return {name.removesuffix("V2") for name in events}


@pytest.mark.parametrize("affine", [0, 1, 2])
@pytest.mark.parametrize("dtype", [ms.float32, ms.bfloat16], ids=str)
def test_layer_norm(compiled, affine, dtype):
    def op(x, *parameters):
        return msf.ops.layer_norm(x, 40, *parameters)

    shapes, dtypes = [(3, 40), *[(40,)] * affine], [dtype, ms.float32, dtype]
    ran = operators_run(compiled, op, shapes, dtypes)
    assert ran >= {"aclnnLayerNorm", "aclnnLayerNormBackward"}


def test_residual_layer_norm(compiled):
    def op(*inputs):
        return msf.ops.residual_layer_norm(*inputs)[0]

    ran = operators_run(compiled, op, [(3, 40), (3, 40), (40,), (40,)], [ms.float16] * 4)
    assert ran >= {"aclnnLayerNorm", "aclnnLayerNormBackward"}


@pytest.mark.parametrize("dtype", [ms.float32, ms.bfloat16], ids=str)
def test_rms_norm(compiled, dtype):
    def op(x, gamma):
        return msf.ops.residual_rms_norm(msf.ops.rms_norm(x, gamma)[0], x)[0]

    ran = operators_run(compiled, op, [(3, 40), (40,)], [ms.bfloat16, dtype])
    assert ran >= {"aclnnRmsNorm", "aclnnRmsNormGrad"}


def test_gated(compiled):
    def op(x, both):
        return msf.ops.gated_activation(x, msf.ops.swiglu(both))

    ran = operators_run(compiled, op, [(3, 40), (3, 80)], [ms.float16] * 2)
    assert ran >= {"aclnnSilu", "aclnnSwiGlu", "aclnnSwiGluGrad"}


@pytest.mark.parametrize("mode", [0, 1])
def test_rotary(compiled, mode):
    def op(x, cos, sin):
        return msf.ops.rotary_position_embedding(x, cos, sin, mode)

    shapes = [(2, 5, 3, 64), *[(1, 5, 1, 64)] * 2]
    assert "aclnnRotaryPositionEmbedding" in operators_run(compiled, op, shapes, [ms.float16] * 3)


@pytest.mark.parametrize("form", ["none", "tanh"])
def test_gelu(compiled, form):
    def op(x, bias):
        return msf.ops.bias_gelu(x, bias, approximate=form)

    ran = operators_run(compiled, op, [(3, 40), (40,)], [ms.bfloat16, ms.float32])
    assert ran >= {"aclnnGelu", "aclnnGeluBackward"}


@pytest.mark.parametrize(
    ("layout", "causal", "mask_shape", "keys"),
    [
        ("BHSD", False, None, 24),
        ("BSHD", True, None, 20),
        ("SBHD", "bottom_right", None, 24),
        ("BHSD", "bottom_right", None, 12),
        ("BSHD", "top_left", (3, 1, 1, 24), 24),
        ("SBHD", False, (20, 24), 24),
    ],
    ids=str,
)
def test_attention(compiled, layout, causal, mask_shape, keys):
    mask = ms.Tensor(RNG.random(mask_shape) < 0.5) if mask_shape else None

    def op(q, k, v):
        return msf.ops.attention(q, k, v, mask, causal=causal, layout=layout)

    sizes = [{"B": 3, "H": 4, "S": 20, "D": 64}, *[{"B": 3, "H": 2, "S": keys, "D": 64}] * 2]
    shapes = [[size[axis] for axis in layout] for size in sizes]
    assert operators_run(compiled, op, shapes, [ms.bfloat16] * 3) >= FLASH


@pytest.mark.parametrize("dtype", [ms.float16, ms.bfloat16], ids=str)
def test_attention_with_a_bias(compiled, dtype):
    def op(q, k, v, bias):
        return msf.ops.attention(q, k, v, bias=bias, causal=True)

    shapes = [*[(3, 2, 20, 64)] * 3, (2, 20, 20)]
    ran = operators_run(compiled, op, shapes, [*[dtype] * 3, ms.float32])
    assert ran >= {"aclnnSoftmax", "aclnnSoftmaxBackward"}
