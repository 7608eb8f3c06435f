"""`key_lengths` and `window`."""

from functools import partial

import mindspore as ms
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mindspore_fused as msf
from mindspore_fused import ops
from mindspore_fused._catalog.attention import LAYOUTS
from tests import reference
from tests.backends import ASCEND, BEST_CPU, CPUS, CUDA, FALLBACK
from tests.emulators.vendor_ops import as_if_on, calls
from tests.numeric import (
    ROUNDING,
    assert_all_close,
    assert_close,
    exact,
    generators,
    gradients,
    normal,
    tensor,
)
from tests.ops.test_attention import Case, cases, check

KERNELS = ("RangedAttention", "RangedAttentionGrad")
ALL = [True] * 4


def on(*targets):
    return pytest.mark.parametrize("target", targets, ids=lambda target: target.name)


@st.composite
def with_ranges(draw, plain):
    case = draw(plain)
    if case.causal:
        case.window = draw(st.none() | st.integers(1, 20) | st.integers(1, case.keys))
    if case.window is None or draw(st.booleans()):
        case.key_lengths = [case.keys - draw(st.integers(0, case.keys)) for _ in range(case.batch)]
        case.index_dtype = draw(st.sampled_from([ms.int32, ms.int64]))
    return case


@on(FALLBACK, *CPUS, CUDA)
@settings(max_examples=20)
@given(with_ranges(cases), generators)
def test_ranges(target, case, rng):
    check(target, case, rng)


@on(BEST_CPU, CUDA)
@pytest.mark.parametrize(
    "case",
    [
        Case(270, 270, 32, dtype=ms.float16, causal="top_left", window=65, bias=ALL),
        Case(130, 330, 8, 2, causal="bottom_right", window=97, key_lengths=[330, 193], bias=[True]),
        Case(200, 70, 8, causal="top_left", window=30, key_lengths=[64], mask=ALL, bias=ALL),
        Case(70, 200, 128, 2, dtype=ms.bfloat16, key_lengths=[0, 129], layout="SBHD"),
        Case(70, 200, 8, causal="bottom_right", key_lengths=[20], window=2**70),
    ],
)
def test_many_tiles(target, case):
    check(target, case)


def column(values):
    return tensor(np.reshape(values, (1, 1, len(values), -1)))


def test_window_counts_the_query_itself(backend):
    zeros = column([0] * 4)
    with backend.running("RangedAttention"):
        out = ops.attention(zeros, zeros, column([1, 2, 4, 8]), causal=True, window=2)
        assert_close(out, exact(column([1, 1.5, 3, 6])))


def test_nan_past_the_length(backend):
    cache = [[1, 2], [np.nan, np.nan]]
    inputs, lengths = [column([[1, 1]]), column(cache), column(cache)], tensor([1], ms.int32)

    def attention(q, k, v):
        return ops.attention(q, k, v, key_lengths=lengths)

    with backend.running(*KERNELS):
        assert_close(attention(*inputs), [[[[1, 2]]]])
        dq, dk, dv = exact(gradients(attention, inputs, column([[1, 1]])))
    assert not dq.any()
    assert not dk.any()
    assert dv.ravel().tolist() == [1, 1, 0, 0]


# A tile that is only masked still multiplies its values by weights of 0, and so passes a NaN on.
@on(BEST_CPU, CUDA)
@pytest.mark.parametrize("dtype", [ms.float32, ms.float16], ids=str)
def test_tiles_outside_the_window_are_skipped(target, dtype):
    q, k, v, dout = np.random.default_rng(0).normal(size=(4, 1, 1, 400, 8))
    v[:, :, 0] = dout[:, :, -1] = np.nan
    inputs = [tensor(t, dtype) for t in (q, k, v, np.zeros((400, 400)))]

    def attention(q, k, v, bias):
        return ops.attention(q, k, v, bias=bias, causal=True, window=4)

    with target.running(*KERNELS, "RangedAttentionBiasGrad"):
        out = exact(attention(*inputs))[0, 0]
        dq, dk, dv, dbias = map(
            np.squeeze, exact(gradients(attention, inputs, tensor(dout, dtype)))
        )
    assert np.isnan(out[0]).all()
    assert np.isnan(dv[-1]).all()
    assert np.isfinite(out[256:]).all()
    assert np.isfinite(dq[256:-1]).all()
    assert np.isfinite(dv[:256]).all()
    assert np.isfinite(dk[192:256]).all()
    assert not dbias[256:, :128].any()


@on(BEST_CPU, CUDA)
def test_tiles_past_the_length_are_skipped(target):
    """A NaN query would reach every key of a tile that was computed."""
    nans, ones = column([np.nan] * 9), [1] * 200
    lengths, bias = tensor([10], ms.int32), tensor(np.zeros(200))

    def attention(k, v, bias):
        return ops.attention(nans, k, v, bias=bias, key_lengths=lengths)

    with target.running(*KERNELS, "RangedAttentionBiasGrad"):
        for gradient in exact(gradients(attention, [column(ones), column(ones), bias], nans)):
            assert np.isnan(gradient.ravel()[:10]).all()
            assert not gradient.ravel()[64:].any()


X = column([1] * 4)


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (ValueError, "window .* needs causal", {"window": 2}),
        (ValueError, "window must be at least 1", {"window": 0, "causal": True}),
        (TypeError, "window must be an int", {"window": 2.0, "causal": True}),
        (TypeError, "window must be an int", {"window": True, "causal": True}),
        (TypeError, "key_lengths must be an int32 or int64", {"key_lengths": [2]}),
        (TypeError, "key_lengths must be an int32 or int64", {"key_lengths": tensor([2])}),
        (ValueError, "key_lengths must have shape", {"key_lengths": tensor([2, 2], ms.int32)}),
        (ValueError, r"key_lengths .* \[0, 4\], not 5", {"key_lengths": tensor([5], ms.int32)}),
        (ValueError, r"key_lengths .* \[0, 4\], not -1", {"key_lengths": tensor([-1], ms.int64)}),
    ],
)
def test_errors(route, error, message, options):
    with route.selected(), pytest.raises(error, match=message):
        ops.attention(X, X, X, **options)


@on(FALLBACK, CUDA)
@pytest.mark.parametrize("queries", [1, 9])
def test_a_wrong_length_gives_nan_where_nothing_can_raise(target, queries):
    q, k = tensor(np.ones((3, 1, queries, 8))), tensor(np.ones((3, 1, 20, 8)))

    @ms.jit
    def attention(lengths):
        return ops.attention(q, k, k, key_lengths=lengths)

    with target.running("RangedAttention"):
        out = exact(attention(tensor([-1, 20, 2**32 + 1], ms.int64)))
    assert np.isnan(out[::2]).all()
    np.testing.assert_allclose(out[1], 1, rtol=1e-6)


def test_empty_tensors(route):
    for batch, queries, keys in [(0, 1, 20), (1, 0, 20), (1, 1, 0)]:
        q, k = tensor(np.ones((batch, 2, queries, 4))), tensor(np.ones((batch, 1, keys, 4)))
        lengths = tensor([keys] * batch, ms.int32)
        with route.running("RangedAttention"):
            out = ops.attention(q, k, k, causal="bottom_right", key_lengths=lengths, window=2)
            assert_close(out, np.zeros(q.shape))


def test_dynamic_shapes_of_a_growing_cache(route, mode):
    class Step(ms.nn.Cell):
        def attend(self, q, k, v, bias, lengths):
            return ops.attention(
                q,
                k,
                v,
                None,
                bias,
                causal="bottom_right",
                key_lengths=lengths,
                window=9,
                layout="BSHD",
            )

        def construct(self, q, k, v, bias, lengths):
            args = q, k, v, bias, lengths
            return (self.attend(*args), *ms.grad(self.attend, (0, 1, 2, 3))(*args))

    step, rng = Step(), np.random.default_rng(0)
    shapes = [(None, None, 2, 8), (None, None, 1, 8), (None, None, 1, 8), (None,)]
    unknown = [ms.Tensor(shape=shape, dtype=ms.float32) for shape in shapes]
    step.set_inputs(*unknown, ms.Tensor(shape=(None,), dtype=ms.int32))
    for queries, keys, lengths in [(12, 14, [14, 12]), (1, 40, [33])]:
        q = normal(rng, (len(lengths), queries, 2, 8))
        k, v = (normal(rng, (len(lengths), keys, 1, 8)) for _ in range(2))
        bias = normal(rng, keys)
        want, backward = reference.attention(
            *exact([q, k, v, None, bias]),
            "bottom_right",
            None,
            "BSHD",
            key_lengths=lengths,
            window=9,
        )
        with route.running(*KERNELS):
            got = step(q, k, v, bias, tensor(lengths, ms.int32))
            assert_all_close(got, [want, *backward(np.ones(q.shape))], arithmetic=2e-5)


@pytest.mark.parametrize(
    ("layout", "causal", "key_lengths", "window"),
    list(zip(LAYOUTS, ["bottom_right", "top_left", False], [[7, 2], None, [0, 5]], [3, 2, None])),
)
def test_ascend_masks_for_its_vendor(compiled, layout, causal, key_lengths, window):
    rng, case = np.random.default_rng(0), Case(4, 7, 16, 2, dtype=ms.float16, layout=layout)
    case.key_lengths = key_lengths or [7, 7]
    q, dout = case.operand(rng, 2, 4), case.operand(rng, 2, 4)
    k, v = (case.with_nan_past_lengths(case.operand(rng, 1, 7)) for _ in range(2))
    options = {"causal": causal, "layout": layout, "window": window}
    want, backward = reference.attention(*exact([q, k, v]), key_lengths=key_lengths, **options)
    lengths, grad = tensor(key_lengths, ms.int32), ms.ops.GradOperation(True, False, True)

    def attention(q, k, v):
        return ops.attention(
            q, k, v, causal=causal, layout=layout, key_lengths=lengths, window=window
        )

    def both(q, k, v):
        return (attention(q, k, v), *grad(attention)(q, k, v, dout))

    with as_if_on("Ascend"), msf.use_backend("auto"):
        got = compiled(both)(q, k, v)
        explanation = msf.explain(ops.attention, q, k, v, key_lengths=lengths, **options)
    assert_all_close(got, [want, *backward(exact(dout))[:3]], arithmetic=4 * ROUNDING[ms.float16])
    assert calls[0] == "flash_attention_score 0"
    assert "flash_attention_score, with a mask" in explanation.reason


@on(ASCEND)
def test_ascend_falls_back_for_what_its_vendor_lacks(target):
    x = tensor(np.ones((1, 1, 4, 64)), ms.float16)
    explain = partial(msf.explain, ops.attention, causal=True, window=2)
    with as_if_on("Ascend", target), msf.use_backend("auto"):
        for explanation in explain(x, x, x, bias=tensor([0])), explain(X, X, X):
            assert str(explanation) == f"fallback: {target.name} has no RangedAttention kernel"
