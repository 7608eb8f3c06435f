"""The kernels for a few queries against many keys."""

from contextlib import contextmanager

import mindspore as ms
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspore_fused import ops
from mindspore_fused._catalog._meaning import to_bfloat16
from mindspore_fused._catalog.attention import is_decoding
from tests import reference
from tests.backends import BEST_CPU, CPUS, CUDA, OLD_CUDA
from tests.numeric import assert_close, exact, generators, gradients, normal, tensor
from tests.ops.test_attention import Case, cases, check
from tests.ops.test_attention_ranges import ALL, column, on, with_ranges


def parts_so_far(target):
    return target.backend.library.DecodedParts()


@contextmanager
def decoding(target):
    """Proves that a decoding kernel ran. Read the results inside the block."""
    with target.selected():
        before = parts_so_far(target)
        yield
        assert parts_so_far(target) > before


def parts_of(target, q, k):
    with target.selected():
        ops.attention(q, k, k).asnumpy()  # The check on first use decodes too.
        before = parts_so_far(target)
        ops.attention(q, k, k).asnumpy()
        return parts_so_far(target) - before


@st.composite
def few_queries(draw):
    case = draw(cases)
    case.queries = draw(st.just(1) | st.integers(1, 8))
    case.keys = draw(st.integers(16, 100) | st.integers(500, 600))
    # A term of dq is (dout . out) * scale * key, and a key reaches three deviations.
    case.least_scale = 3 * (abs(case.scale) * np.sqrt(case.head_size) if case.scale else 1)
    return case


@on(*CPUS, CUDA)
@settings(max_examples=20)
@given(few_queries() | with_ranges(few_queries()), generators)
def test_decoding(target, case, rng):
    with decoding(target):
        check(target, case, rng)


@on(BEST_CPU, CUDA)
@pytest.mark.parametrize(
    "case",
    [
        Case(1, 77, 64, 1, 3, 3, causal="bottom_right"),
        Case(1, 1100, 128, dtype=ms.float16, layout="BSHD", key_heads=2),
        Case(3, 1030, 8, 2, 1, 5, layout="SBHD", key_lengths=[513, 0], mask=ALL, bias=ALL),
        Case(
            8,
            1030,
            33,
            2,
            dtype=ms.bfloat16,
            causal="bottom_right",
            key_lengths=[1028, 3],
            window=5,
        ),
    ],
)
def test_parts_and_groups(target, case):
    with decoding(target):
        check(target, case)


@on(OLD_CUDA)
def test_card_without_tensor_cores(target):
    with decoding(target):
        check(target, Case(2, 300, dtype=ms.float16))


@on(BEST_CPU, CUDA)
@pytest.mark.parametrize(("queries", "keys"), [(1, 15), (1, 16), (8, 16), (9, 16), (1, 2048)])
def test_shapes_choose_the_kernel_and_the_split(target, queries, keys):
    parts = parts_of(target, column([1] * queries), column([1] * keys))
    assert parts == is_decoding(queries, keys) * -(-keys // (256 if target is CUDA else 512))


@on(BEST_CPU, CUDA)
def test_keys_before_the_window_are_never_read(target):
    cache = column([np.nan] * 1022 + [2, 4, np.nan])
    lengths = tensor([1024], ms.int32)
    with decoding(target):
        out = ops.attention(
            column([0]), cache, cache, causal="bottom_right", key_lengths=lengths, window=2
        )
        assert exact(out).item() == 3


@on(BEST_CPU, CUDA)
@pytest.mark.parametrize("low", [-np.inf, -1e9, np.finfo(np.float32).min])
def test_parts_and_rows_under_a_huge_bias(target, low):
    """The first query is left the last key alone, and the second none, or all with equal weight."""
    bias = np.full((2, 600), low)
    bias[0, -1] = 0
    inputs = [column([0, 0]), column([0] * 600), column(np.arange(600))]

    def attention(q, k, v):
        return ops.attention(q, k, v, bias=tensor(bias))

    share = np.isfinite(low) / 600
    with decoding(target):
        assert_close(attention(*inputs), exact(column([599, share * sum(range(600))])))
        dv = gradients(attention, inputs, column([1, 1]))[2]
        assert_close(dv, exact(column([share] * 599 + [1 + share])))


@on(BEST_CPU, CUDA)
def test_nan_stays_in_its_row_or_head(target):
    rng = np.random.default_rng(0)
    q, k = rng.normal(size=(1, 4, 2, 8)), rng.normal(size=(1, 2, 600, 8))
    v = tensor(k)
    q[0, 0, 1, 0] = k[0, 1, 550, 0] = np.nan
    poisoned = np.zeros(q.shape, bool)
    poisoned[0, 0, 1] = poisoned[0, 2:] = True
    with decoding(target):
        out = exact(ops.attention(tensor(q), tensor(k), v))
    np.testing.assert_array_equal(np.isnan(out), poisoned)


def test_backward_rounds_large_scores_as_forward_did(cpu_backend):
    """One key takes all the weight. Its score is 1e8, so another rounding would be off by e**8."""
    rng = np.random.default_rng(0)
    q, k, v = (normal(rng, (1, 8, length, 64), std=1e4) for length in (1, 21, 21))
    dout = normal(rng, q.shape)
    with decoding(cpu_backend):
        (dv,) = gradients(lambda v: ops.attention(q, k, v), [v], dout)
        assert_close(dv, reference.attention(*exact([q, k, v]))[1](exact(dout))[2])


def test_bfloat16_rounds_the_factors(cpu_backend):
    """With equal keys the softmax is exact. The second call's scores are equal once rounded."""
    rng = np.random.default_rng(0)
    q, v = normal(rng, (1, 2, 1, 24)), normal(rng, (1, 1, 32, 24))
    k = tensor(np.broadcast_to(rng.normal(size=24), v.shape))
    with decoding(cpu_backend):
        out = ops.attention(q, k, v, compute_dtype=ms.bfloat16)
        assert_close(out, reference.attention(*map(to_bfloat16, exact([q, k, v])))[0])
        q, k = column([[1 + 2**-9, 1]]), column([[1000, 0], [0, 1001]] * 8)
        out = ops.attention(q, k, column([[1, 0], [0, 1]] * 8), compute_dtype=ms.bfloat16)
        assert_close(out, [[[[0.5, 0.5]]]])
