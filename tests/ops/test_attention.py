from dataclasses import dataclass

import mindspore as ms
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindspore_fused import _reference as reference
from mindspore_fused import ops
from tests.numeric import (
    ARITHMETIC,
    FLOATS,
    ROUNDING,
    assert_close,
    exact,
    floats,
    generators,
    gradients,
    normal,
    tensor,
)


@dataclass
class Case:
    queries: int = 70
    keys: int = 70
    head_size: int = 64
    batch: int = 1
    key_heads: int = 1
    group: int = 1
    dtype: object = ms.float32
    layout: str = "BHSD"
    causal: object = False
    scale: object = None
    # For each trailing axis of the scores, whether it is there in full or broadcast.
    mask: object = None
    bias: object = None
    wide_bias: bool = True

    def operand(self, rng, heads, length):
        sizes = {"B": self.batch, "H": heads, "S": length, "D": self.head_size}
        return normal(rng, [sizes[axis] for axis in self.layout], self.dtype)

    def over_scores(self, axes):
        full = (self.batch, self.key_heads * self.group, self.queries, self.keys)
        return [n if kept else 1 for n, kept in zip(full[4 - len(axes) :], axes)]


broadcasts = st.none() | st.lists(st.booleans(), min_size=1, max_size=4)
cases = st.builds(
    Case,
    queries=st.integers(1, 140),
    keys=st.integers(1, 210),
    head_size=st.integers(1, 70) | st.sampled_from([32, 64, 128]),
    batch=st.integers(1, 2),
    key_heads=st.integers(1, 2),
    group=st.integers(1, 3),
    dtype=floats,
    layout=st.sampled_from(["BHSD", "BSHD", "SBHD"]),
    causal=st.sampled_from([False, False, "top_left", "bottom_right"]),
    scale=st.sampled_from([None, None, 0.1, -0.2, 0.0]),
    mask=broadcasts,
    bias=broadcasts,
    wide_bias=st.booleans(),
)


def check(backend, case, rng=None):
    rng = rng or np.random.default_rng(0)
    q, dout = (case.operand(rng, case.key_heads * case.group, case.queries) for _ in range(2))
    k, v = (case.operand(rng, case.key_heads, case.keys) for _ in range(2))
    blocked = case.mask and rng.random(case.over_scores(case.mask)) < 0.3
    bias_dtype = ms.float32 if case.wide_bias else case.dtype
    bias = case.bias and normal(rng, case.over_scores(case.bias), bias_dtype)
    options = {"causal": case.causal, "scale": case.scale, "layout": case.layout}
    want, backward = reference.attention(*exact([q, k, v]), blocked, exact(bias), **options)

    def attention(q, k, v, bias):
        return ops.attention(q, k, v, tensor(blocked, ms.bool_), bias, **options)

    # Backward starts from the rounded output, and matrix units take rounded weights.
    arithmetic = 2 * ARITHMETIC + 2 * ROUNDING[case.dtype]
    kernels = ["Attention", "AttentionGrad"] + ["AttentionBiasGrad"] * (bias is not None)
    with backend.running(*[name + case.layout for name in kernels]):
        out = attention(q, k, v, bias)
        assert out.dtype == case.dtype
        assert_close(out, want, None, arithmetic)
        # A score's gradient is a difference of two sums over the head, and these are summed again.
        terms = np.sqrt(case.head_size * q.size / case.head_size / case.keys)
        got = gradients(attention, [q, k, v, bias], dout)
        for gradient, wanted in zip(got, backward(exact(dout))):
            if wanted is not None:
                floor = terms if gradient is got[3] else terms / np.sqrt(case.head_size)
                assert_close(gradient, wanted, max(np.abs(wanted).max(), floor), arithmetic)


@given(cases, generators)
def test_attention(backend, case, rng):
    check(backend, case, rng)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("head_size", [1, 24, 64, 80, 128, 256])
def test_head_sizes(backend, head_size, dtype):
    check(backend, Case(head_size=head_size, dtype=dtype, causal=True))


@pytest.mark.parametrize("dtype", [ms.float32, ms.float16], ids=str)
@pytest.mark.parametrize("causal", [False, "top_left", "bottom_right"])
@pytest.mark.parametrize(("queries", "keys"), [(130, 500), (400, 130)])
def test_many_tiles(backend, queries, keys, causal, dtype):
    check(backend, Case(queries, keys, causal=causal, dtype=dtype, mask=[True]))


@pytest.mark.parametrize("dtype", [ms.float32, ms.bfloat16], ids=str)
@pytest.mark.parametrize("axes", range(16), ids="{:04b}".format)
def test_every_broadcast(backend, axes, dtype):
    kept = [bit == "1" for bit in f"{axes:04b}"]
    check(backend, Case(67, 99, 8, 2, 1, 2, dtype, mask=kept[::-1], bias=kept))


VALUES = [[[[1, 2], [3, 4]]]]


def zeros(length):
    return tensor(np.zeros((1, 1, length, 2)))


@pytest.mark.parametrize("by", ["mask", "bias"])
def test_row_with_no_key(backend, by):
    blocked = np.array([[True, True], [False, False]])
    given = tensor(blocked, ms.bool_) if by == "mask" else tensor(np.where(blocked, -np.inf, 0))
    inputs = [zeros(2), zeros(2), tensor(VALUES)]

    def attention(q, k, v):
        return ops.attention(q, k, v, **{by: given})

    with backend.running("AttentionBHSD", "AttentionGradBHSD"):
        assert_close(attention(*inputs), [[[[0, 0], [2, 3]]]])
        dq, dk, dv = exact(gradients(attention, inputs, tensor(np.ones((1, 1, 2, 2)))))
    assert not dq.any()
    assert not dk.any()
    assert (dv == 0.5).all()


def test_padding_mask_beside_a_float_mask(backend):
    mask, bias = tensor([False, True], ms.bool_), tensor(np.zeros((1, 2)))
    with backend.running("AttentionBHSD"):
        out = ops.attention(zeros(1), zeros(2), tensor([[np.eye(2)]]), mask, bias)
        assert_close(out, [[[[1, 0]]]])


@pytest.mark.parametrize(("causal", "want"), [("top_left", [1, 2]), ("bottom_right", [2, 3])])
def test_causal_corners(backend, causal, want):
    with backend.running("AttentionBHSD"):
        assert_close(ops.attention(zeros(1), zeros(2), tensor(VALUES), causal=causal), [[[want]]])


@pytest.mark.parametrize("low", [-1e9, np.finfo(np.float32).min])
def test_row_under_a_huge_finite_bias(backend, low):
    def attention(v):
        return ops.attention(zeros(1), zeros(2), v, bias=tensor([low, low]))

    with backend.running("AttentionBHSD", "AttentionGradBHSD"):
        assert_close(attention(tensor(VALUES)), [[[[2, 3]]]])
        (dv,) = gradients(attention, [tensor(VALUES)], tensor(np.ones((1, 1, 1, 2))))
        assert_close(dv, np.full((1, 1, 2, 2), 0.5))


def test_one_key_leaves_later_gradients_right(backend):
    check(backend, Case(keys=1))
    check(backend, Case(keys=2))


def test_65536_heads(backend):
    rng = np.random.default_rng(0)
    q, k, v = (normal(rng, (256, 256, 2, 2)) for _ in range(3))
    with backend.running("AttentionBHSD"):
        assert_close(ops.attention(q, k, v), reference.attention(*exact([q, k, v]))[0])


@pytest.mark.parametrize("dtype", [ms.float32, ms.float16], ids=str)
def test_nan_stays_in_its_row_or_head(backend, dtype):
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 3, 20, 64))
    q[0, 0, 5, 0] = k[0, 1, 3, 0] = np.nan
    poisoned = np.zeros(q.shape, bool)
    poisoned[0, 0, 5] = poisoned[0, 1] = True
    with backend.running("AttentionBHSD"):
        out = exact(ops.attention(*(tensor(t, dtype) for t in (q, k, v))))
    np.testing.assert_array_equal(np.isnan(out), poisoned)


def test_no_keys(backend):
    with backend.running("AttentionBHSD"):
        assert_close(ops.attention(zeros(3) + 1, zeros(0), zeros(0)), np.zeros((1, 1, 3, 2)))


def test_no_queries(backend):
    inputs = [zeros(0), zeros(2), tensor(VALUES)]
    with backend.running("AttentionGradBHSD"):
        assert ops.attention(*inputs).shape == (1, 1, 0, 2)
        assert not np.any(exact(gradients(ops.attention, inputs, zeros(0))[1:]))
