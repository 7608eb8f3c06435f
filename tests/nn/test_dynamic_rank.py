"""One graph serves inputs of several ranks, as it does with stock's LayerNorm and GELU."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import mint, nn

import mindspore_fused as msf
from mindspore_fused import ops
from tests import reference
from tests.backends import BEST_CPU
from tests.fusion import converted
from tests.numeric import ARITHMETIC, assert_all_close, assert_close, exact, normal, tensor

WIDTH = converted.WIDTH
SHAPES = [(3, WIDTH), (2, 3, WIDTH), (1, 2, 3, WIDTH)]

in_a_graph = pytest.mark.parametrize("mode", [ms.GRAPH_MODE], ids=["graph"], indirect=True)


class WithGradients(nn.Cell):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def weighted(self, x, dy, *rest):
        return self.function(x, *rest) * dy

    def construct(self, x, dy, *rest):
        dx, _, *drest = ms.ops.GradOperation(get_all=True)(self.weighted)(x, dy, *rest)
        return self.function(x, *rest), dx, *drest


def of_any_rank(cell, count, *static):
    cell.set_inputs(*[ms.Tensor(shape=None, dtype=ms.float32)] * count, *static)
    return cell


def check(function, meaning, *rest):
    cell, rng = of_any_rank(WithGradients(function), 2, *rest), np.random.default_rng(0)
    for shape in SHAPES:
        x, dy = normal(rng, shape), normal(rng, shape)
        y, backward = meaning(*exact([x, *rest]))
        want = [y, *backward(exact(dy))[: 1 + len(rest)]]
        assert_all_close(cell(x, dy, *rest), want, arithmetic=3 * ARITHMETIC)  # Up to three ops.
    assert len(cell.compile_cache) == 1


def over_axes(first, x, eps=1e-5):
    """LayerNorm's meaning, for the axes from `first` on."""
    rows = (*x.shape[:first], -1)
    y, backward = reference.layer_norm(x.reshape(rows), eps=eps)
    return y.reshape(x.shape), lambda dy: [backward(dy.reshape(rows))[0].reshape(x.shape)]


@in_a_graph
def test_ops(route, mode):
    def chain(x, weight, bias):
        active = ops.bias_gelu(x, bias)
        return ops.gelu(ops.residual_layer_norm(active, x, weight)[0])

    def meaning(x, weight, bias):
        active, active_back = reference.gelu(x, bias)
        y, norm_back = reference.layer_norm(active + x, weight)
        out, out_back = reference.gelu(y)

        def backward(dy):
            dsum, dweight, _ = norm_back(out_back(dy)[0])
            dx, dbias = active_back(dsum)
            return dx + dsum, dweight, dbias

        return out, backward

    rng = np.random.default_rng(1)
    with route.running(
        "ResidualLayerNorm", "AffineLayerNormGrad", "Gelu", "GeluGrad", "BiasGeluGrad"
    ):
        check(chain, meaning, normal(rng, WIDTH), normal(rng, WIDTH))


@in_a_graph
def test_normalized_shape_taken_from_the_input(route, mode):
    def layer_norm(x, weight, bias):
        return ops.layer_norm(x, x.shape[-1:], weight, bias)

    rng = np.random.default_rng(1)
    with route.running("LayerNorm", "AffineLayerNormGrad"):
        check(layer_norm, reference.layer_norm, normal(rng, WIDTH), normal(rng, WIDTH))


@in_a_graph
@pytest.mark.parametrize(("norm_axis", "params_axis"), [(-1, -1), (-2, -2), (1, -1)])
def test_layer_norm_cell(route, mode, norm_axis, params_axis):
    cell = msf.nn.LayerNorm(SHAPES[0][params_axis:], norm_axis, params_axis, epsilon=1e-5)
    with route.running("LayerNorm", "Affine" * (norm_axis == params_axis) + "LayerNormGrad"):
        check(cell, lambda x: over_axes(norm_axis, x))


@in_a_graph
@pytest.mark.parametrize(("axes", "message"), [((0, 0), "spans 2 axes"), ((2, -1), "one axis")])
def test_axes_are_still_checked(mode, axes, message):
    cell = of_any_rank(msf.nn.LayerNorm((4,), *axes), 1)
    with pytest.raises(ValueError, match=message):
        cell(tensor(np.ones((3, 4)))).asnumpy()


def test_fused_model_under_jit():
    expanded = converted.Module3()
    model = nn.SequentialCell(nn.LayerNorm((WIDTH,)), nn.GELU(), mint.nn.LayerNorm(WIDTH), expanded)
    assert len(msf.fuse(model).fused) == 4

    @ms.jit(dynamic=1)
    def run(x):
        return model(x)

    affine = exact([expanded.mul_7_w, expanded.add_8_bias])
    with BEST_CPU.running("LayerNorm", "Gelu"):
        for shape in [*SHAPES, (WIDTH,)]:
            x = normal(np.random.default_rng(0), shape)
            y, _ = reference.gelu(reference.layer_norm(exact(x), eps=1e-7)[0], None, "tanh")
            y, _ = reference.layer_norm(reference.layer_norm(y)[0], *affine, 1e-12)
            assert_close(run(x), y, arithmetic=4 * ARITHMETIC)
