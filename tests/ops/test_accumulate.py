import mindspore as ms
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mindspore_fused as msf
from mindspore_fused import ops
from tests.backends import ASCEND, BEST_CPU, CUDA, FALLBACK
from tests.numeric import (
    FLOATS,
    assert_all_close,
    assert_close,
    exact,
    floats,
    generators,
    normal,
    parameter,
    tensor,
)
from tests.ops.test_ema import sizes
from tests.raw import launch

KERNEL = "ClipAndAccumulate"


def model(sums, grads, limit):
    """The new sums, and the norm."""
    norm = np.linalg.norm(np.concatenate([g.ravel() for g in grads]))
    factor = 1 if norm <= limit else limit / norm
    return [s + g * factor for s, g in zip(sums, grads)], norm


def check(backend, grads, limit, wrap=float):
    rng = np.random.default_rng(1)
    sums, before = [parameter(rng.normal(0, 0.01, g.shape)) for g in grads], exact(grads)
    want, want_norm = model(exact(sums), before, limit)
    scales = [np.abs([*s.ravel(), 0.01]).max() for s in want]
    with backend.running(KERNEL):
        norm = ops.clip_and_accumulate(sums, grads, wrap(limit))
        assert norm.dtype == ms.float32
        assert_close(norm, want_norm)
        assert_all_close(sums, want, scales)
    assert all(map(np.array_equal, exact(grads), before))


@given(
    st.lists(st.tuples(sizes, floats), max_size=6),
    st.sampled_from([0.5, 8.0, 1024.0, np.inf]),
    st.sampled_from([float, tensor, parameter]),
    generators,
)
def test_values(backend, specs, limit, wrap, rng):
    check(backend, [normal(rng, *spec) for spec in [*specs, ((), ms.float32)]], limit, wrap)


def test_500_mixed_tensors(backend):
    rng = np.random.default_rng(0)
    check(backend, [normal(rng, i % 37, FLOATS[i % 3]) for i in range(500)], 10.0)


@pytest.mark.parametrize("values", [[0, 0], [300, 400]], ids=["zeros", "squares overflow"])
def test_extreme_halves(backend, values):
    check(backend, [tensor(values, ms.float16)], 1.0)


@pytest.mark.parametrize("limit", [1.0, np.inf])
@pytest.mark.parametrize(("bad", "want"), [(np.nan, np.nan), (-np.inf, np.inf), (3e38, np.inf)])
def test_a_norm_that_is_not_finite_adds_nothing(backend, bad, want, limit):
    sums = [parameter([1, 2]), parameter([3, 4])]
    with backend.running(KERNEL):
        norm = ops.clip_and_accumulate(sums, [tensor([1, 1]), tensor([bad, bad])], limit)
        np.testing.assert_equal(exact(norm), want)
        np.testing.assert_equal(exact(sums), [[1, 2], [3, 4]])


class MicroBatches(ms.nn.Cell):
    """The loop's length is a Tensor, so a graph cannot unroll it."""

    def __init__(self):
        super().__init__()
        self.sums = ms.ParameterTuple([parameter(np.zeros(5)), parameter(0)])
        self.limit = parameter(2)

    def construct(self, rows, count):
        i, norms = count * 0, self.limit * 0
        while i < count:
            row = rows[i]
            norm = ops.clip_and_accumulate(self.sums, (row[:5].half(), row[5]), self.limit)
            ms.ops.assign(self.limit, self.limit * 0.5)
            i, norms = i + 1, norms + norm  # Not `+=`: see tests/lasting_effects.py.
        return norms, self.sums[0] * 1, self.sums[1] * 1


def test_in_a_loop_that_moves_the_limit(binding, mode):
    rows, cell = np.random.default_rng(0).integers(-8, 8, (4, 6)) / 16, MicroBatches()
    sums, norms = exact(cell.sums), 0
    for i, row in enumerate(rows):
        sums, norm = model(sums, [row[:5], row[5]], 2 * 0.5**i)
        norms += norm
    with binding.running(KERNEL):
        assert_all_close(cell(tensor(rows), tensor(4, ms.int32)), [norms, *sums], [None, 1, 1])


def test_a_call_whose_norm_is_unused_still_adds(binding, compiled):
    total, grad = parameter([1, 1]), tensor([3, 4])

    def twice(g):
        before = total * 1
        ops.clip_and_accumulate((total,), (g,), 1.0)
        ops.clip_and_accumulate((total,), (g,), 1.0)
        return before, total * 1

    with binding.running(KERNEL):
        assert_all_close(compiled(twice)(grad), [[1, 1], [2.2, 2.6]])


def test_the_norm_has_no_gradient(binding, compiled):
    total = parameter([0, 0])

    def weighted(g):
        return ops.clip_and_accumulate((total,), (g,), 1.0) * g.sum()

    with binding.running(KERNEL):
        assert_close(compiled(ms.grad(weighted))(tensor([3, 4])), [5, 5])
        assert_close(total, [0.6, 0.8])


def test_float64_takes_the_fallback_unrounded():
    total, grad = parameter([1, 1], ms.float64), tensor([0.3, 0.4], ms.float64)
    with msf.use_backend("auto"):
        assert_close(ops.clip_and_accumulate([total], [grad], 0.1), 0.5)
    assert_close(total, [1.06, 1.08], arithmetic=1e-15)


G = tensor([3, 4])
BAD_CALLS = [
    (ValueError, "sums must hold", lambda sums: ([], [], 1.0)),
    (ValueError, "grads has 1", lambda sums: (sums, [G], 1.0)),
    (ValueError, r"grads\[1\] has shape", lambda sums: (sums, [G, tensor([1])], 1.0)),
    (TypeError, r"grads\[1\]", lambda sums: (sums, [G, None], 1.0)),
    (TypeError, r"sums\[1\].*Parameter", lambda sums: ([sums[0], G], [G, G], 1.0)),
    (ValueError, r"sums\[1\].*twice", lambda sums: ([sums[0]] * 2, [G, G], 1.0)),
    (ValueError, "shares memory with grads", lambda sums: (sums, sums[::-1], 1.0)),
    (ValueError, "clip_norm", lambda sums: (sums, [G, G], 0.0)),
    (ValueError, "clip_norm", lambda sums: (sums, [G, G], tensor(np.nan))),
    (ValueError, "clip_norm", lambda sums: (sums, [G, G], G)),
]


@pytest.mark.parametrize(("error", "named", "arguments"), BAD_CALLS)
def test_bad_calls_write_nothing(route, error, named, arguments):
    sums = [parameter([1, 2]), parameter([3, 4])]
    with route.selected(), pytest.raises(error, match=named):
        ops.clip_and_accumulate(*arguments(sums))
    np.testing.assert_equal(exact(sums), [[1, 2], [3, 4]])


@pytest.mark.parametrize("limit", [0.0, -1.0, np.nan])
def test_the_cpu_kernel_refuses_a_limit_out_of_range(limit):
    library, (total, grad) = BEST_CPU.backend.entry_points, np.ones((2, 3), np.float32)
    norm = np.zeros(1, np.float32)
    assert launch(library, KERNEL, np.zeros(1, np.int8), total, grad, limit, norm, None) == 1
    assert library.last_error().startswith("clip_norm")
    assert total.tolist() == [1, 1, 1]


@pytest.mark.parametrize("target", [FALLBACK, CUDA, ASCEND], ids=lambda target: target.name)
def test_elsewhere_it_gives_nan(target):
    total = parameter([0, 0])

    def add(limit):
        ops.clip_and_accumulate((total,), (G,), limit)
        return total * 1

    with target.running(KERNEL):
        assert np.isnan(exact(ms.jit(add)(tensor(-1)))).all()
