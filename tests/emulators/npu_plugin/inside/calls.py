"""Our kernels through the glue, against float64. No value here passes through an op of CANN's."""

from functools import partial

import mindspore as ms
import numpy as np
import pytest
from mindspore import mint

import mindspore_fused as msf
from mindspore_fused._catalog.accumulate import accumulated
from tests import reference
from tests.emulators.npu_plugin import device as npu
from tests.numeric import assert_all_close, assert_close, exact, normal, parameter

SHAPES = [(3, 5), (70,), ()]
UNIT = [1] * len(SHAPES)  # The scale of the terms, of which a 0-d result is no measure.
RNG = np.random.default_rng(0)


def parameters(dtype=ms.float32):
    return ms.ParameterTuple(parameter(RNG.normal(size=shape), dtype) for shape in SHAPES)


def tensors(dtype=ms.float32):
    return tuple(normal(RNG, shape, dtype) for shape in SHAPES)


def test_ema_update(compiled):
    shadows, params = parameters(), parameters(ms.bfloat16)
    want = exact(shadows)

    @compiled
    def step():
        msf.ops.ema_update(shadows, params, 0.75)

    for _ in range(2):
        want = [reference.ema(*pair, 0.75) for pair in zip(want, exact(params))]
        with npu.running("EmaUpdate"):
            step()
        assert_all_close(shadows, want, UNIT)


def test_lars_update(compiled):
    params, velocities, grads = parameters(), parameters(), tensors()
    settings = {"weight_decay": 0.1, "coefficient": 0.5}
    before = zip(*exact([params, grads, velocities]))
    want = [reference.lars(*state, 0.25, **settings) for state in before]

    @compiled
    def step(grads):
        msf.ops.lars_update(params, grads, velocities, 0.25, weight_decay=0.1, coefficient=0.5)

    with npu.running("LarsUpdate"):
        step(grads)
    assert_all_close(params, [w for w, _ in want], UNIT)
    assert_all_close(velocities, [v for _, v in want], UNIT)


def test_clip_and_norm(compiled):
    x = tensors()

    @compiled
    def clip(x):
        return msf.ops.clip_by_global_norm(x, 2.0), msf.ops.global_norm(x)

    with npu.running("ClipByGlobalNorm", "GlobalNorm"):
        clipped, norm = clip(x)
    assert_all_close(clipped, reference.clip_by_global_norm(exact(x), 2.0))
    assert_close(norm, np.sqrt(sum((t * t).sum() for t in exact(x))))


def test_clip_and_accumulate(compiled):
    sums, grads, limit = parameters(), tensors(ms.float16), parameter(2)
    want = accumulated(exact(sums), exact(grads), 2)

    @compiled
    def add(grads):
        return msf.ops.clip_and_accumulate(sums, grads, limit)

    with npu.running("ClipAndAccumulate"):
        norm = add(grads)
    assert_all_close(sums, want, UNIT)
    assert_close(norm, np.sqrt(sum((t * t).sum() for t in exact(grads))))


def layer_norm(x, weight, bias):
    return msf.ops.layer_norm(x, 40, weight, bias)


def gelu(x):
    return msf.ops.gelu(x)


def attention(q, k, v):
    return msf.ops.attention(q, k, v, causal=True)


@pytest.mark.parametrize(
    ("kernels", "op", "meaning", "shapes", "dtype", "arithmetic"),
    [
        (
            "LayerNorm AffineLayerNormGrad",
            layer_norm,
            reference.layer_norm,
            [(3, 40), (40,), (40,)],
            ms.float32,
            4e-6,
        ),
        ("Gelu GeluGrad", gelu, reference.gelu, [(3, 40)], ms.float32, 4e-6),
        (
            "AttentionBHSD AttentionGradBHSD",
            attention,
            partial(reference.attention, causal=True),
            [(1, 2, 20, 64)] * 3,
            ms.float16,
            2e-3,  # The weights are rounded to 16 bits before their products.
        ),
    ],
    ids=["layer_norm", "gelu", "attention"],
)
def test_with_gradients(compiled, kernels, op, meaning, shapes, dtype, arithmetic):
    inputs, dy = [normal(RNG, shape, dtype) for shape in shapes], normal(RNG, shapes[0], dtype)
    y, backward = meaning(*exact(inputs))
    grad = ms.ops.GradOperation(get_all=True, sens_param=True)(op)

    @compiled
    def both(dy, *inputs):
        return op(*inputs), *grad(*inputs, dy)

    with npu.running(*kernels.split()):
        got = both(dy, *inputs)
    assert_all_close(got, [y, *backward(exact(dy))[: len(inputs)]], arithmetic=arithmetic)


@pytest.mark.parametrize("axis", [0, 1])
def test_views_made_outside_and_inside(compiled, axis):
    """On Ascend a graph has views too."""
    x = normal(RNG, (6, 8))

    @compiled
    def of_views(x, view):
        return msf.ops.gelu(view), msf.ops.gelu(mint.transpose(x, 0, 1))

    with npu.running("Gelu"):
        got = of_views(x, mint.narrow(x, axis, 2, 3))
    y = reference.gelu(exact(x))[0]
    assert_all_close(got, [y.take(range(2, 5), axis), y.T])


def test_an_empty_tensor(compiled):
    x = normal(RNG, (0, 3)), normal(RNG, 5)
    with npu.running("ClipByGlobalNorm"):
        got = compiled(msf.ops.clip_by_global_norm)(x, 0.5)
    assert_all_close(got, reference.clip_by_global_norm(exact(x), 0.5))


def test_dynamic_shapes():
    @ms.jit(input_signature=ms.Tensor(shape=[None, 40], dtype=ms.float32))
    def normalised(x):
        return msf.ops.layer_norm(x, 40)

    for rows in (3, 700, 1):
        x = normal(RNG, (rows, 40))
        with npu.running("LayerNorm"):
            y = normalised(x)
        assert_close(y, reference.layer_norm(exact(x))[0])


@pytest.mark.parametrize(("level", "count"), [("O0", 150), ("O1", 2)])
def test_a_graph_orders_reads_and_writes(level, count):
    a, b = (
        ms.ParameterTuple(parameter(RNG.normal(size=9)) for _ in range(count)) for _ in range(2)
    )
    old_a, old_b = np.array(exact([a, b]))
    new_a = reference.ema(old_a, old_b, 0.25)

    @ms.jit(jit_level=level)
    def step():
        before = msf.ops.global_norm(a)
        msf.ops.ema_update(a, b, 0.25)
        msf.ops.ema_update(b, a, 0.25)
        return before, msf.ops.global_norm(a)

    with npu.running("EmaUpdate", "GlobalNorm"):
        norms = step()
    assert_all_close(norms, [np.linalg.norm(old_a), np.linalg.norm(new_a)])
    assert_all_close(b, reference.ema(old_b, new_a, 0.25))
