"""Every op in PyNative, `ms.jit` and GRAPH_MODE, with static and dynamic shapes."""

from contextlib import contextmanager

import mindspore as ms
import numpy as np
import pytest

import mindspore_fused as msf
from mindspore_fused import ops
from tests import reference
from tests.numeric import (
    ARITHMETIC,
    FLOATS,
    ROUNDING,
    assert_all_close,
    assert_close,
    exact,
    normal,
    parameter,
    tensor,
)
from tests.turns import jit_or_graph

BLOCK_KERNELS = (
    "LayerNorm",
    "ResidualLayerNorm",
    "AffineLayerNormGrad",
    "Gelu",
    "GeluGrad",
    "BiasGeluGrad",
    "AttentionBSHD",
    "AttentionGradBSHD",
    "AttentionBiasGradBSHD",
)


@contextmanager
def running_block(backend):
    if backend.has_attention(ms.float32, 64, has_bias=True):
        with backend.running(*BLOCK_KERNELS):
            yield
    else:
        with backend.running(*BLOCK_KERNELS[:-3]), msf.use_backend("auto"):
            yield


def block(x, weight, bias, score_bias, dy):
    # One cast for each use, because MindSpore cannot add up bfloat16 gradients on CPU.
    k, v, residual, query = [(x * 2**i / 2**i).astype(dy.dtype) for i in range(4)]
    normalized = ops.layer_norm(query, x.shape[-1:], weight)
    mixed = ops.attention(normalized, k, v, None, score_bias, causal=True, layout="BSHD")
    y, total = ops.residual_layer_norm(ops.bias_gelu(mixed, bias), residual, None, bias)
    out = ops.gelu(y, approximate="tanh").astype(x.dtype)
    return ((out + total.astype(x.dtype)) * dy.astype(x.dtype)).sum(), out


def block_and_gradients(x, weight, bias, score_bias, dy):
    gradients, (out,) = ms.grad(block, (0, 1, 2, 3), has_aux=True)(x, weight, bias, score_bias, dy)
    return out, *gradients


def block_reference(x, weight, bias, score_bias, dy):
    normalized, norm_back = reference.layer_norm(x, weight)
    mixed, mix_back = reference.attention(normalized, x, x, None, score_bias, True, layout="BSHD")
    active, active_back = reference.gelu(mixed, bias)
    y, sum_back = reference.layer_norm(active + x, None, bias)
    out, out_back = reference.gelu(y, None, "tanh")
    dsum, _, dbias = sum_back(out_back(dy)[0])
    dsum += dy
    dmixed, dbias_more = active_back(dsum)
    dq, dk, dv, dscore_bias = mix_back(dmixed)
    dx, dweight, _ = norm_back(dq)
    return out, dx + dk + dv + dsum, dweight, dbias + dbias_more, dscore_bias


def check_block(run, batch, length, dtype=ms.float32):
    rng = np.random.default_rng(0)
    x, dy = (normal(rng, (batch, length, 2, 64), dtype) for _ in range(2))
    args = (
        tensor(exact(x)),
        normal(rng, 64, std=0.5),
        normal(rng, 64),
        normal(rng, (length, length)),
        dy,
    )
    # Five ops in a row, each with its own error.
    arithmetic = 5 * (ARITHMETIC + ROUNDING[dtype])
    assert_all_close(run(*args), block_reference(*exact(args)), arithmetic=arithmetic)


def fresh(function):
    """MindSpore caches compiled code by function, and with it the backend."""
    return type(function)(function.__code__.replace(), function.__globals__)


def test_block(backend, compiled):
    with running_block(backend):
        check_block(compiled(fresh(block_and_gradients)), 2, 5)


@jit_or_graph
@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_block_in_16_bits(binding, compiled, dtype):
    with running_block(binding):
        check_block(compiled(fresh(block_and_gradients)), 2, 5, dtype)


def test_attention_on_matrix_units(backend, compiled):
    def attention(q, k, v, mask):
        return ops.attention(q, k, v, mask, scale=0.2)

    def query_gradient(q, k, v, mask):
        return ms.grad(attention)(q, k, v, mask)

    rng = np.random.default_rng(0)
    qkv, blocked = [normal(rng, (1, 2, 9, 64), ms.float16) for _ in range(3)], np.arange(9) > 6
    out, backward = reference.attention(*exact(qkv), blocked, scale=0.2)
    with backend.running("AttentionBHSD", "AttentionGradBHSD"):
        dq = compiled(query_gradient)(*qkv, tensor(blocked, ms.bool_))
        assert_close(dq, backward(np.ones_like(out))[0], arithmetic=2 * ROUNDING[ms.float16])


def test_one_mask_serves_two_calls(binding, compiled):
    def twice(x, mask):
        return ops.attention(x, x, ops.attention(x, x, x, mask), mask)

    x, mask = tensor(np.zeros((1, 1, 2, 64)), ms.float16), tensor([False, True], ms.bool_)
    with binding.running("AttentionGradBHSD"):
        dx = ms.grad(compiled(twice))(x, mask)
        assert_close(dx, np.repeat([[[[2], [0]]]], 64, -1))


def test_per_tensor_settings_of_a_long_list(binding, compiled):
    weights, velocities = (tuple(parameter([0]) for _ in range(40)) for _ in range(2))

    def step(g, rates):
        ops.lars_update(weights, (g,) * 40, velocities, rates, adapt=False)
        return g

    with binding.running("LarsUpdate"):
        compiled(step)(tensor([1]), tensor(np.arange(40))).asnumpy()
        assert np.ravel(exact(weights)).tolist() == list(range(0, -40, -1))


def dynamic(*shape):
    return ms.Tensor(shape=shape, dtype=ms.float32)


@pytest.mark.parametrize("width", [64, None])
def test_dynamic_shapes(binding, mode, width):
    class Block(ms.nn.Cell):
        def construct(self, x, weight, bias, score_bias, dy):
            return block_and_gradients(x, weight, bias, score_bias, dy)

    cell, x, vector = Block(), dynamic(None, None, 2, width), tensor(np.zeros(64))
    with running_block(binding):
        cell.set_inputs(x, vector, vector, dynamic(None, None), x)
        for batch, length in [(2, 5), (3, 70), (1, 2)]:
            check_block(cell, batch, length)
    assert len(cell.compile_cache) == (mode == ms.GRAPH_MODE)


def test_clip_with_dynamic_shapes(binding, mode):
    class Clip(ms.nn.Cell):
        def construct(self, a, b):
            return ops.clip_by_global_norm((a, b), 2.0)

    cell, rng = Clip(), np.random.default_rng(0)
    with binding.running("ClipByGlobalNorm"):
        cell.set_inputs(dynamic(None), dynamic(None, 3))
        for n in (2, 50000):
            x = [normal(rng, n), normal(rng, (n + 1, 3))]
            assert_all_close(cell(*x), reference.clip_by_global_norm(exact(x), 2.0))


def test_updates_with_dynamic_shapes(binding, mode):
    class Update(ms.nn.Cell):
        def __init__(self):
            super().__init__()
            self.w, self.v, self.s = parameter([3, 4]), parameter([0, 0]), parameter([0, 0])

        def construct(self, g):
            ops.lars_update((self.w,), (g,), (self.v,), 1.0, adapt=False)
            ops.ema_update((self.s,), (g,), 0.5)
            return self.w + self.s

    cell = Update()
    with binding.running("LarsUpdate", "EmaUpdate"):
        cell.set_inputs(dynamic(None))
        assert_close(cell(tensor([2, 2])), [2, 3])


def test_dynamic_shapes_are_still_checked(binding, mode):
    class BiasGelu(ms.nn.Cell):
        def construct(self, x, bias):
            return ops.bias_gelu(x, bias)

    cell = BiasGelu()
    with binding.selected():
        cell.set_inputs(dynamic(None, None), dynamic(None))
        with pytest.raises(ValueError, match="bias must have shape"):
            cell(tensor(np.ones((2, 3))), tensor([1])).asnumpy()


def test_update_deep_in_a_call_stack_is_kept(binding, compiled):
    shadow, weight, velocity = parameter([0]), parameter([4]), parameter([0])

    def inner(g):
        ops.lars_update((weight,), (g,), (velocity,), 1.0, adapt=False)
        ops.ema_update((shadow,), (weight,), 0.5)

    def middle(g):
        inner(g)

    def outer(g):
        middle(g)
        return g

    with binding.running("EmaUpdate", "LarsUpdate"):
        compiled(outer)(tensor([2])).asnumpy()
        assert_close(shadow, [1])


def test_compiled_update_of_bfloat16(cpu_backend, compiled):
    shadow = parameter([0], ms.bfloat16)

    def update(x):
        ops.ema_update((shadow,), (x,), 0.5)
        return x

    with cpu_backend.running("EmaUpdate"):
        compiled(update)(tensor([2])).asnumpy()
        assert_close(shadow, [1])


# On CPU, MindSpore's graphs cannot read a bfloat16 Parameter between two writes.
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_updates_are_ordered_against_reads_and_the_optimizer(binding, mode, dtype):
    class Step(ms.nn.Cell):
        def __init__(self):
            super().__init__()
            self.w, self.s = parameter([8, 16]), parameter([0, 0], dtype)
            self.v = parameter([0, 0], dtype)
            self.momentum = ms.nn.Momentum([self.w], 1.0, 0.0)

        def construct(self, g):
            first = self.w * 1
            self.momentum((g,))
            ops.ema_update((self.s,), (self.w,), 0.5)
            second = self.s.astype(ms.float32) * 1
            (clipped,) = ops.clip_by_global_norm((g,), 100.0)
            ops.lars_update((self.w,), (clipped,), (self.v,), 2.0, momentum=0.0, adapt=False)
            third = self.w * 1
            # The same call twice must not be merged into one.
            ops.ema_update((self.s,), (self.w,), 0.5)
            ops.ema_update((self.s,), (self.w,), 0.5)
            return first, second, third, self.s.astype(ms.float32) * 1

    step, w, s, g = Step(), np.array([8.0, 16.0]), np.zeros(2), np.array([2.0, 4.0])
    with binding.running("EmaUpdate", "LarsUpdate", "ClipByGlobalNorm"):
        for _ in range(2):
            second, third = (s + w - g) / 2, w - 3 * g
            want = [w, second, third, (second + 3 * third) / 4]
            assert_all_close(step(tensor(g)), want)
            w, s = want[2:]


def test_2000_tensors_in_one_compiled_op(cpu_backend):
    shadows = ms.ParameterTuple([parameter([0] * (1 + i % 5)) for i in range(1000)])
    weights = ms.ParameterTuple([parameter([2] * (1 + i % 5)) for i in range(1000)])

    class Update(ms.nn.Cell):
        def __init__(self):
            super().__init__()
            self.shadows, self.weights = shadows, weights

        @ms.jit
        def construct(self):
            ops.ema_update(self.shadows, self.weights, 0.5)
            return self.shadows[-1] * 1

    before = cpu_backend.backend.launches("EmaUpdate")
    with cpu_backend.selected():
        Update()().asnumpy()
    assert cpu_backend.backend.launches("EmaUpdate") == before + 1
    assert (np.concatenate(exact(shadows)) == 1).all()


def test_float64_takes_the_fallback(compiled):
    rng = np.random.default_rng(0)
    shapes = [(2, 5, 2, 64), 64, 64, (5, 5), (2, 5, 2, 64)]
    args = [normal(rng, shape, ms.float64) for shape in shapes]
    with msf.use_backend("auto"):
        got = compiled(fresh(block_and_gradients))(*args)
    assert_all_close(got, block_reference(*exact(args)), arithmetic=1e-12)
