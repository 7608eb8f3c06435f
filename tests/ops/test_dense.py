import math
from functools import partial

import mindspore as ms
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import mindspore_fused as msf
from mindspore_fused import ops
from mindspore_fused._catalog._meaning import to_bfloat16
from mindspore_fused._catalog.dense import ACTIVATIONS
from tests import reference
from tests.backends import ASCEND, BEST_CPU, CUDA
from tests.numeric import (
    ARITHMETIC,
    ROUNDING,
    assert_all_close,
    assert_close,
    exact,
    floats,
    generators,
    gradients,
    normal,
    parameter,
    tensor,
)

GRADS = ("DenseInputGrad", "DenseWeightGrad", "DenseBiasGrad")
narrow_dense = partial(ops.dense, compute_dtype=ms.bfloat16)

# On both sides of each choice of a path: few rows, few outputs, and ragged vectors.
sizes = st.sampled_from([1, 2, 4, 5, 8, 9, 16, 17, 47, 64, 129, 300])


def layer(rng, rows, inputs, outputs, dtype=ms.float32, weight_dtype=ms.float32):
    """Tensors whose results have a size of about 1, and a gradient for those."""
    x, dy = normal(rng, (*rows, inputs), dtype), normal(rng, (*rows, outputs), dtype)
    weight = normal(rng, (outputs, inputs), weight_dtype, std=inputs**-0.5)
    return [x, weight, normal(rng, outputs, weight_dtype)], dy


def scales(dy, inputs):
    return [3 * math.sqrt(dy.shape[-1] / inputs + 1), *[3 * math.sqrt(dy.size / dy.shape[-1])] * 2]


@given(sizes, sizes, sizes, floats, st.booleans(), generators)
@example(70, 1100, 530, ms.float32, False, np.random.default_rng(0))
def test_values_and_gradients(cpu_route, rows, inputs, outputs, dtype, is_mixed, rng):
    given, dy = layer(rng, (rows,), inputs, outputs, dtype, ms.float32 if is_mixed else dtype)
    want, backward = reference.dense(*exact(given))
    with cpu_route.running("Dense", *GRADS):
        y = ops.dense(*given)
        assert y.dtype == dtype
        assert_close(y, want, scale=3)
        assert_all_close(gradients(ops.dense, given, dy), backward(exact(dy)), scales(dy, inputs))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [ms.float32, ms.float16])
def test_activations(cpu_route, activation, dtype):
    given, dy = layer(np.random.default_rng(0), (3, 7), 40, 37, dtype)
    want, backward = reference.dense(*exact(given), activation)
    function = partial(ops.dense, activation=activation)
    with cpu_route.running("ActivatedDense", "ActivationGrad", *GRADS):
        assert_close(function(*given), want, scale=3)
        # The activation's gradient is stored in the input's dtype.
        error = max(ARITHMETIC, ROUNDING[dtype])
        assert_all_close(gradients(function, given, dy), backward(exact(dy)), scales(dy, 40), error)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_at_the_extremes(cpu_route, activation):
    z, one = tensor([[-np.inf], [-1e20], [-100], [100], [1e20], [np.inf]]), tensor([[1]])
    function = partial(ops.dense, weight=one, activation=activation)
    with cpu_route.running("ActivatedDense", "ActivationGrad"):
        assert_close(function(z), np.maximum(exact(z), 0), scale=1)
        assert_close(gradients(function, [z], ms.ops.ones_like(z))[0], exact(z) > 0, scale=1)
        assert np.isnan(exact(function(tensor([[np.nan]]))))


@given(sizes, sizes, sizes, generators)
def test_bfloat16_rounds_both_factors_and_nothing_else(cpu_route, rows, inputs, outputs, rng):
    given, dy = layer(rng, (rows,), inputs, outputs)
    x, weight, bias = exact(given)
    want, backward = reference.dense(to_bfloat16(x), to_bfloat16(weight), bias)
    # The fallback's backward products are MindSpore's own, and take the gradient as it is.
    dx, dweight, _ = backward(to_bfloat16(exact(dy)) if cpu_route.is_native else exact(dy))
    with cpu_route.running("Dense", *GRADS):
        y = narrow_dense(*given)
        assert y.dtype == ms.float32
        assert_close(y, want, scale=3)
        want_gradients = [dx, dweight, exact(dy).sum(0)]
        assert_all_close(gradients(narrow_dense, given, dy), want_gradients, scales(dy, inputs))


@pytest.mark.parametrize("rows", [1, 20, 300])
@pytest.mark.parametrize(
    ("x", "weight", "want"),
    [
        ([1] * 1024, [1] * 1024, 1024),
        ([np.inf, 0, -np.inf], [1, 1, -1], np.inf),
        ([1 + 2**-8], [1], 1),  # A tie goes to the even neighbour, below
        ([1 + 3 * 2**-8], [1], 1 + 2**-6),  # or above.
        ([1], [3e38], to_bfloat16(3e38)),
        ([1, 0, 0], [np.uint32(0x7F800001).view(np.float32), 0, 0], np.nan),
        ([1, 0, 0], [np.uint32(0xFFFFFFFF).view(np.float32), 0, 0], np.nan),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bfloat16_values(cpu_route, rows, x, weight, want):
    with cpu_route.running("Dense"):
        got = narrow_dense(tensor([x] * rows), tensor([weight] * 33))
        np.testing.assert_array_equal(exact(got), np.full((rows, 33), want))


@pytest.mark.parametrize("rows", [3, 17, 300])
@pytest.mark.parametrize("function", [ops.dense, narrow_dense], ids=["float32", "bfloat16"])
def test_a_nan_stays_in_its_row_and_column(cpu_backend, function, rows):
    x, weight = np.ones((rows, 67)), np.ones((35, 67))
    x[1, 0] = weight[2, -1] = np.nan
    with cpu_backend.running("Dense"):
        np.testing.assert_array_equal(exact(function(tensor(x), tensor(weight))), x @ weight.T)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(0, 3, 2), (4, 0, 2), (4, 3, 0)])
def test_empty(route, rows, inputs, outputs):
    x, weight = tensor(np.ones((2, rows, inputs))), tensor(np.ones((outputs, inputs)))
    with route.running("ActivatedDense"):
        y = ops.dense(x, weight, tensor(np.ones(outputs)), activation="relu")
        assert_close(y, np.ones((2, rows, outputs)))


def test_no_packed_copy_outlives_a_change_of_the_weights(mode):
    cell, x = msf.nn.Dense(64, 40, has_bias=False), tensor(np.ones((300, 64)))
    changes = [
        lambda w: w.set_data(tensor(np.ones(w.shape))),
        lambda w: ms.ops.assign(w, tensor(np.full(w.shape, 2))),
        lambda w: w.asnumpy().fill(3),
    ]
    with BEST_CPU.running("Dense"):
        for value, change in enumerate(changes, 1):
            cell(x).asnumpy()
            change(cell.weight)
            assert (exact(cell(x)) == 64 * value).all()


def test_only_wanted_gradients_are_computed(mode):
    class Step(ms.nn.Cell):
        def __init__(self):
            super().__init__()
            self.layer = msf.nn.Dense(3, 2)
            self.layer.weight.requires_grad = False

        def forward(self, x):
            return self.layer(ms.ops.stop_gradient(x))

        def construct(self, x):
            return ms.grad(self.forward, None, self.layer.bias)(x)

    before = list(map(BEST_CPU.backend.launches, GRADS))
    with BEST_CPU.running("DenseBiasGrad"):
        assert_close(Step()(tensor(np.ones((5, 3)))), [5, 5])
    assert list(map(BEST_CPU.backend.launches, GRADS))[:2] == before[:2]


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_second_derivatives(mode, activation):
    """A gradient penalty, against difference quotients of the first derivative in float64."""
    rng = np.random.default_rng(0)
    given, _ = layer(rng, (2, 3), 5, 4)

    def loss(x, weight, bias):
        y = ops.dense(x, weight, bias, activation=activation)
        return (y * y).sum()

    def penalty(x, weight, bias):
        dx, dweight, dbias = ms.grad(loss, (0, 1, 2))(x, weight, bias)
        return (dx * dx).sum() + (dweight * dweight).sum() + (dbias * dbias).sum()

    class Step(ms.nn.Cell):
        def construct(self, x, weight, bias):
            return ms.grad(penalty, (0, 1, 2))(x, weight, bias)

    def first(*values):
        y, backward = reference.dense(*values, activation)
        return backward(2 * y)

    at, step = exact(given), 1e-7
    along = first(*at)
    above, below = [first(*[v + s * d for v, d in zip(at, along)]) for s in (step, -step)]
    with BEST_CPU.running(*GRADS):
        want = [(a - b) / step for a, b in zip(above, below)]
        assert_all_close(Step()(*given), want, arithmetic=2e-5)  # Stock's exp is exact to 5e-6.


def test_eager_second_derivative_of_a_matrix_past_a_stock_activation(route):
    cell = msf.nn.Dense(1, 1, "ones", "zeros", activation="tanh")
    t = np.tanh(0.5)
    with route.running("Dense"):
        got = ms.grad(ms.grad(lambda x: cell(x) ** 2))(tensor([[0.5]]))
        assert_close(got, np.array([[2 * (1 - t * t) * (1 - 3 * t * t)]]), arithmetic=1e-5)


@pytest.mark.parametrize("shape", [(None, None, 6), None], ids=["sizes", "rank"])
def test_dynamic_shapes(route, shape):
    rng = np.random.default_rng(0)
    (_, weight, bias), _ = layer(rng, (1,), 6, 4)

    class Both(ms.nn.Cell):
        def forward(self, x):
            return ops.dense(x, weight, bias, activation="silu")

        @ms.jit
        def construct(self, x):
            return self.forward(x), ms.grad(self.forward)(x)

    cell = Both()
    cell.set_inputs(ms.Tensor(shape=shape, dtype=ms.float32))
    with route.running("ActivatedDense", "DenseInputGrad"):
        for x in normal(rng, (2, 3, 6)), normal(rng, (1, 20, 6)):
            want, backward = reference.dense(*exact([x, weight, bias]), "silu")
            assert_all_close(cell(x), [want, backward(np.ones(want.shape))[0]], arithmetic=1e-5)


def test_float64_takes_the_fallback():
    given, _ = layer(np.random.default_rng(0), (3,), 5, 4, ms.float64, ms.float64)
    with msf.use_backend("auto"):
        assert_close(ops.dense(*given), reference.dense(*exact(given))[0], arithmetic=1e-15)


@pytest.mark.parametrize("target", [CUDA, ASCEND], ids=lambda target: target.name)
def test_accelerators_follow_the_stock_product_with_our_activation(target, compiled):
    given, dy = layer(np.random.default_rng(0), (7,), 16, 24)
    want, backward = reference.dense(*exact(given), "gelu")

    def function(x, weight, bias):
        return ops.dense(x, weight, bias, activation="gelu")

    def pull(x, weight, bias, dy):
        return ms.ops.GradOperation(get_all=True, sens_param=True)(function)(x, weight, bias, dy)

    with target.running("Gelu", "BiasGeluGrad"):
        assert msf.explain(ops.dense, *given).backend == "vendor"
        assert_close(compiled(function)(*given), want, scale=3)
        assert_all_close(compiled(pull)(*given, dy), backward(exact(dy)), scales(dy, 16))


def test_explain_says_what_bfloat16_costs(cpu_route):
    x = parameter(np.ones((1, 1, 2, 2)))
    with cpu_route.selected():
        reasons = [
            msf.explain(ops.dense, x, x[0, 0], compute_dtype=ms.bfloat16).reason,
            msf.explain(ops.attention, x, x, x, compute_dtype=ms.bfloat16).reason,
        ]
        assert "round" not in msf.explain(ops.dense, x, x[0, 0], compute_dtype=ms.float32).reason
    has_instruction = cpu_route.is_native and cpu_route.backend.library.HasBFloat16Products()
    assert all(("AVX512-BF16" if has_instruction else "round") in reason for reason in reasons)
