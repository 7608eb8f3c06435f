from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import mindspore as ms
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mindspore_fused as msf
from mindspore_fused import ops
from mindspore_fused._catalog._meaning import to_bfloat16
from tests import reference
from tests.backends import ASCEND, CPUS, CUDA, FALLBACK, OLD_CUDA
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
    key_lengths: object = None
    window: object = None
    index_dtype: object = ms.int32
    # Of the terms of a gradient, where there are too few queries for its largest value to show it.
    least_scale: float = 0

    def operand(self, rng, heads, length):
        sizes = {"B": self.batch, "H": heads, "S": length, "D": self.head_size}
        return normal(rng, [sizes[axis] for axis in self.layout], self.dtype)

    def with_nan_past_lengths(self, operand):
        is_past = np.arange(self.keys) >= np.reshape(self.key_lengths, (-1, 1, 1))
        is_past = is_past[..., None].transpose(["BHSD".index(axis) for axis in self.layout])
        return tensor(np.where(is_past, np.nan, exact(operand)), self.dtype)

    def is_ranged(self, backend):
        needs_workspace = backend in (CUDA, OLD_CUDA) and self.queries <= 8 and self.keys > 256
        return bool(self.key_lengths or self.window or needs_workspace)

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


@contextmanager
def attending(backend, query, bias, *kernels, layout="BHSD", is_ranged=False):
    """Proves that the kernels ran, or where the backend promises none, that `explain` says so."""
    if backend.has_attention(query.dtype, query.shape[-1], bias is not None):
        with backend.running(
            *["Ranged" + name if is_ranged else name + layout for name in kernels]
        ):
            yield
        return
    with backend.selected(), msf.use_backend("auto"):
        one = tensor(np.zeros((1, 1, 1, query.shape[-1])), query.dtype)
        explanation = msf.explain(
            ops.attention, one, one, one, bias=None if bias is None else tensor([0])
        )
        assert explanation.backend == "fallback"
        assert "attention needs" in explanation.reason
        yield


def check(backend, case, rng=None):
    rng = rng or np.random.default_rng(0)
    q, dout = (case.operand(rng, case.key_heads * case.group, case.queries) for _ in range(2))
    k, v = (case.operand(rng, case.key_heads, case.keys) for _ in range(2))
    blocked = case.mask and rng.random(case.over_scores(case.mask)) < 0.3
    bias_dtype = ms.float32 if case.wide_bias else case.dtype
    bias = case.bias and normal(rng, case.over_scores(case.bias), bias_dtype)
    if case.key_lengths:
        k, v = (case.with_nan_past_lengths(t) for t in (k, v))
    options = {
        "causal": case.causal,
        "scale": case.scale,
        "layout": case.layout,
        "window": case.window,
    }
    want, backward = reference.attention(
        *exact([q, k, v]), blocked, exact(bias), key_lengths=case.key_lengths, **options
    )
    options["key_lengths"] = tensor(case.key_lengths, case.index_dtype)

    def attention(q, k, v, bias):
        return ops.attention(q, k, v, tensor(blocked, ms.bool_), bias, **options)

    # Backward starts from the rounded output, and matrix units take rounded weights.
    arithmetic = 2 * ARITHMETIC + 2 * ROUNDING[case.dtype]
    kernels = ["Attention", "AttentionGrad"] + ["AttentionBiasGrad"] * (bias is not None)
    with attending(
        backend, q, bias, *kernels, layout=case.layout, is_ranged=case.is_ranged(backend)
    ):
        out = attention(q, k, v, bias)
        assert out.dtype == case.dtype
        assert_close(out, want, None, arithmetic)
        # A score's gradient is a difference of two sums over the head, and these are summed again.
        terms = np.sqrt(case.head_size * q.size / case.head_size / case.keys)
        got = gradients(attention, [q, k, v, bias], dout)
        for gradient, wanted in zip(got, backward(exact(dout))):
            if wanted is not None:
                floor = terms if gradient is got[3] else terms / np.sqrt(case.head_size)
                scale = max(np.abs(wanted).max(), floor, case.least_scale)
                assert_close(gradient, wanted, scale, arithmetic)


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


# On tensor cores a warp owns 32 queries and a block 128, and keys come 64 at a time.
@pytest.mark.parametrize("target", [CUDA], ids=lambda target: target.name)
@pytest.mark.parametrize(
    ("queries", "keys", "head_size", "causal"),
    [
        (17, 63, 32, False),
        (32, 64, 128, "top_left"),
        (33, 65, 64, "bottom_right"),
        (128, 128, 32, "top_left"),
        (129, 129, 128, "top_left"),
        (97, 128, 64, "bottom_right"),
        (161, 64, 64, "bottom_right"),
    ],
)
def test_edges_of_warps_and_blocks(target, queries, keys, head_size, causal):
    check(target, Case(queries, keys, head_size, dtype=ms.float16, causal=causal))


# A row of 80 keys is a multiple of 16 bytes in every dtype, one of 72 in a bias but not in a mask,
# and one of 68 in float32 alone. Where rows are broadcast, the first head is aligned and no other.
@pytest.mark.parametrize("target", [CUDA], ids=lambda target: target.name)
@pytest.mark.parametrize(
    ("keys", "head_size", "dtype", "wide_bias", "kept"),
    [
        (80, 64, ms.float16, False, "111"),
        (80, 128, ms.bfloat16, False, "111"),
        (80, 128, ms.float16, True, "101"),
        (80, 64, ms.float16, False, "110"),
        (80, 128, ms.float32, True, "111"),
        (72, 32, ms.bfloat16, False, "111"),
        (68, 64, ms.bfloat16, True, "111"),
        (65, 64, ms.float16, False, "101"),
    ],
    ids=str,
)
def test_alignment_of_bias_and_mask(target, keys, head_size, dtype, wide_bias, kept):
    axes = [bit == "1" for bit in kept]
    terms = {"mask": axes, "bias": axes, "wide_bias": wide_bias}
    check(target, Case(41, keys, head_size, group=2, dtype=dtype, **terms))


def test_long_float32_sum_does_not_drift(backend):
    """Tensor cores round toward zero, and positive terms would all lose on the same side."""
    rng = np.random.default_rng(0)
    q, k = (normal(rng, (1, 1, length, 8)) for length in (9, 4096))
    v = tensor(rng.uniform(1, 2, k.shape))
    with attending(backend, q, None, "Attention"):
        assert_close(ops.attention(q, k, v), reference.attention(*exact([q, k, v]))[0])


VALUES = [[1, 2], [3, 4]]
# The second reaches matrix units, which take 16-bit heads of usual sizes.
KINDS = [(ms.float32, 2), (ms.float16, 64)]


@pytest.fixture(params=KINDS, ids=["float32", "float16"])
def head(request):
    """Makes one head from a count of zero rows, or from rows of two values, which it repeats."""
    dtype, size = request.param

    def head(rows):
        rows = np.zeros((rows, 2)) if isinstance(rows, int) else np.asarray(rows)
        return tensor(np.tile(rows, size // 2).reshape(1, 1, len(rows), size), dtype)

    return head


@pytest.mark.parametrize("by", ["mask", "bias"])
def test_row_with_no_key(backend, head, by):
    blocked = np.array([[True, True], [False, False]])
    mask = tensor(blocked, ms.bool_) if by == "mask" else None
    bias = tensor(np.where(blocked, -np.inf, 0)) if by == "bias" else None
    inputs = [head(2), head(2), head(VALUES)]

    def attention(q, k, v):
        return ops.attention(q, k, v, mask, bias)

    with attending(backend, head(2), bias, "Attention", "AttentionGrad"):
        assert_close(attention(*inputs), exact(head([[0, 0], [2, 3]])))
        dq, dk, dv = exact(gradients(attention, inputs, head(np.ones((2, 2)))))
    assert not dq.any()
    assert not dk.any()
    assert (dv == 0.5).all()


def test_padding_mask_beside_a_float_mask(backend, head):
    mask, bias = tensor([False, True], ms.bool_), tensor(np.zeros((1, 2)))
    with attending(backend, head(1), bias, "Attention"):
        out = ops.attention(head(1), head(2), head(np.eye(2)), mask, bias)
        assert_close(out, exact(head([[1, 0]])))


@pytest.mark.parametrize(("causal", "want"), [("top_left", [1, 2]), ("bottom_right", [2, 3])])
def test_causal_corners(backend, head, causal, want):
    with attending(backend, head(1), None, "Attention"):
        out = ops.attention(head(1), head(2), head(VALUES), causal=causal)
        assert_close(out, exact(head([want])))


@pytest.mark.parametrize("low", [-1e9, np.finfo(np.float32).min])
def test_row_under_a_huge_finite_bias(backend, head, low):
    bias = tensor([low, low])

    def attention(v):
        return ops.attention(head(1), head(2), v, bias=bias)

    with attending(backend, head(1), bias, "Attention", "AttentionGrad"):
        assert_close(attention(head(VALUES)), exact(head([[2, 3]])))
        (dv,) = gradients(attention, [head(VALUES)], head([[1, 1]]))
        assert_close(dv, np.full(dv.shape, 0.5))


def one_open_key(dtype, keys):
    """Attention to the last key alone, and its operands."""
    rng, mask = np.random.default_rng(0), tensor(np.arange(keys) < keys - 1, ms.bool_)
    operands = [normal(rng, (1, 2, length, 64), dtype) for length in (9, keys, keys)]
    return lambda q, k, v: ops.attention(q, k, v, mask), operands


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("keys", [1, 150])
def test_one_open_key_gives_exactly_its_value(backend, keys, dtype):
    attention, (q, k, v) = one_open_key(dtype, keys)
    with attending(backend, q, None, "Attention"):
        assert (exact(attention(q, k, v)) == exact(v)[:, :, -1:]).all()


# On matrix units dout . v and dout . out are added up in different orders, and round differently.
@pytest.mark.parametrize("target", [FALLBACK, *CPUS], ids=lambda target: target.name)
@pytest.mark.parametrize("keys", [1, 150])
def test_one_open_key_passes_no_gradient_to_the_scores(target, keys):
    attention, operands = one_open_key(ms.float32, keys)
    dout = normal(np.random.default_rng(1), operands[0].shape)
    with attending(target, dout, None, "AttentionGrad"):
        dq, dk, _ = exact(gradients(attention, operands, dout))
    assert not dq.any()
    assert not dk.any()


def test_one_key_leaves_later_gradients_right(backend):
    check(backend, Case(keys=1))
    check(backend, Case(keys=2))


def test_65536_heads(backend):
    rng = np.random.default_rng(0)
    q, k, v = (normal(rng, (256, 256, 2, 2)) for _ in range(3))
    with attending(backend, q, None, "Attention"):
        assert_close(ops.attention(q, k, v), reference.attention(*exact([q, k, v]))[0])


@pytest.mark.parametrize("dtype", [ms.float32, ms.float16], ids=str)
def test_nan_stays_in_its_row_or_head(backend, dtype):
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 3, 20, 64))
    q[0, 0, 5, 0] = k[0, 1, 3, 0] = np.nan
    poisoned = np.zeros(q.shape, bool)
    poisoned[0, 0, 5] = poisoned[0, 1] = True
    with attending(backend, tensor(q, dtype), None, "Attention"):
        out = exact(ops.attention(*(tensor(t, dtype) for t in (q, k, v))))
    np.testing.assert_array_equal(np.isnan(out), poisoned)


def test_no_keys(backend, head):
    with attending(backend, head(3), None, "Attention"):
        assert_close(ops.attention(head(np.ones((3, 2))), head(0), head(0)), exact(head(3)))


def test_no_queries(backend, head):
    inputs = [head(0), head(2), head(VALUES)]
    with attending(backend, head(0), None, "AttentionGrad"):
        assert ops.attention(*inputs).shape == head(0).shape
        assert not np.any(exact(gradients(ops.attention, inputs, head(0))[1:]))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("head_size", [32, 64, 128])
def test_card_without_tensor_cores(head_size, dtype):
    check(OLD_CUDA, Case(head_size=head_size, dtype=dtype, mask=[True], bias=[True, True]))


@pytest.mark.parametrize("layout", ["BHSD", "BSHD", "SBHD"])
def test_bfloat16_rounds_the_factors(cpu_route, layout):
    """With two equal keys the softmax is exact, which leaves only the rounding of the values."""
    rng = np.random.default_rng(0)
    narrow = partial(ops.attention, layout=layout, compute_dtype=ms.bfloat16)
    q, v = normal(rng, (2, 2, 2, 24)), normal(rng, (2, 2, 2, 24))
    k = tensor(np.broadcast_to(rng.normal(size=24), q.shape))
    want, _ = reference.attention(*map(to_bfloat16, exact([q, k, v])), layout=layout)
    with cpu_route.running("NarrowAttention"):
        out = narrow(q, k, v)
        assert out.dtype == ms.float32
        assert_close(out, want)


def test_bfloat16_rounds_the_query(cpu_route):
    """The scores are equal only if both elements of the query round to 1."""
    q = tensor([[[[1 + 2**-9, 1, 1]]]])
    k, v = tensor([[[[1000, 0, 0], [0, 1000, 0]]]]), tensor([[[[1, 0, 0], [0, 1, 0]]]])
    with cpu_route.running("NarrowAttention"):
        assert_close(ops.attention(q, k, v, compute_dtype=ms.bfloat16), [[[[0.5, 0.5, 0]]]])


@pytest.mark.parametrize("target", [CUDA, ASCEND], ids=lambda target: target.name)
def test_bfloat16_on_an_accelerator_rounds_first(target):
    x = tensor(np.full((1, 1, 2, 64), 1 + 2**-9), ms.float16)
    with target.running("AttentionBHSD"):
        assert (exact(ops.attention(x, x, x, compute_dtype=ms.bfloat16)) == 1).all()
