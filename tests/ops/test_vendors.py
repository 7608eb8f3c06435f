"""What "auto" takes on Ascend. Here that runs on CPU."""

import mindspore as ms
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mindspore import mint, nn

import mindspore_fused as msf
from mindspore_fused import ops
from mindspore_fused._catalog.attention import LAYOUTS
from mindspore_fused._catalog.gated import gated_activation, swiglu
from mindspore_fused._catalog.rms_norm import rms_norm
from mindspore_fused._catalog.rotary import rotary
from mindspore_fused._probes import TOLERANCE, relative_error
from mindspore_fused._runtime import devices
from mindspore_fused._runtime.dtypes import NAMES
from tests import reference
from tests.backends import ASCEND
from tests.emulators.vendor_ops import as_if_on, calls
from tests.numeric import exact, generators, normal, parameter, tensor

pytestmark = pytest.mark.filterwarnings("ignore:mindspore_fused runs on")


@pytest.fixture(autouse=True)
def auto(no_silent_fallback, monkeypatch):
    monkeypatch.setenv("MINDSPORE_FUSED_BACKEND", "auto")


def check(function, meaning, inputs, rng, compiled, scores=0):
    """Values and to within what `mindspore-fused check` allows. Returns the values."""
    want, backward = meaning(*exact(inputs))
    dy, grad = normal(rng, want.shape, inputs[0].dtype), ms.ops.GradOperation(True, False, True)
    places = tuple(
        sum(t is not None for t in inputs[:i]) if x is not None else -1
        for i, x in enumerate(inputs)
    )

    def of_given(*given):
        return function(*[None if place < 0 else given[place] for place in places])

    def with_gradients(dy, *given):
        return of_given(*given), grad(of_given)(*given, dy)

    given = [t for t in inputs if t is not None]
    y, found = compiled(with_gradients)(dy, *given)
    assert [t.dtype for t in (y, *found)] == [t.dtype for t in (dy, *given)]
    wanted = [want, *[g for g, t in zip(backward(exact(dy)), inputs) if t is not None]]
    for got, right in zip([y, *found], wanted):
        terms = np.sqrt(scores / right.size)  # A bias's gradient is a sum.
        assert relative_error(exact(got), right, max(terms, 0.5)) <= TOLERANCE[NAMES[y.dtype]]
    return exact(y)


@pytest.mark.parametrize(
    "dtypes",
    [(ms.float16, ms.float16), (ms.float32, None), (ms.float16, ms.float32), (None, None)],
    ids=str,
)
def test_layer_norm_and_gelu(compiled, dtypes):
    rng = np.random.default_rng(0)
    x, residual = normal(rng, (3, 40), ms.float16), normal(rng, (3, 40), ms.float16)
    weight, bias = (dtype and normal(rng, 40, dtype) for dtype in dtypes)

    def chain(x, weight, bias):
        y = ops.residual_layer_norm(x, residual, weight, bias, 0.5)[0]
        y = ops.layer_norm(y, 40)
        return ops.gelu(y) if bias is None else ops.bias_gelu(y, residual[0], approximate="tanh")

    def meaning(x, weight, bias):
        y, first = reference.layer_norm(x + exact(residual), weight, bias, 0.5)
        y, second = reference.layer_norm(y)
        y, third = (
            reference.gelu(y) if bias is None else reference.gelu(y, exact(residual)[0], "tanh")
        )
        return y, lambda dy: first(second(third(dy)[0])[0])

    with as_if_on("Ascend"):
        check(chain, meaning, [x, weight, bias], rng, compiled)
    assert calls[:3] == ["layer_norm", "layer_norm", "gelu"]


@pytest.mark.parametrize("dtype", [ms.float16, ms.float32], ids=str)
def test_rms_norm_and_swiglu(compiled, dtype):
    rng = np.random.default_rng(0)
    x, residual = normal(rng, (4, 40), ms.float16), normal(rng, (4, 40), ms.float16)

    def chain(x, gamma):
        y = ops.residual_rms_norm(x, residual, None, 0.5)[0]
        return ops.swiglu(ops.rms_norm(y, gamma)[0], 0)

    def meaning(x, gamma):
        y, first = rms_norm(x + exact(residual), None, 0.5)
        y, second = rms_norm(y, gamma)
        y, third = swiglu(y, 0)

        def backward(dy):
            dz, dgamma = second(third(dy)[0])
            return first(dz)[0], dgamma

        return y, backward

    with as_if_on("Ascend"):
        check(chain, meaning, [x, normal(rng, 40, dtype)], rng, compiled)
    assert calls[:3] == ["rms_norm", "rms_norm", "swiglu"]


@pytest.mark.parametrize("activation", ["silu", "relu", "gelu", "gelu_tanh"])
def test_gated_activation(compiled, activation):
    def gated(gate, up):
        return ops.gated_activation(gate, up, activation)

    rng = np.random.default_rng(0)
    inputs = [normal(rng, (3, 40)), normal(rng, (3, 40))]
    with as_if_on("Ascend"):
        check(gated, lambda *both: gated_activation(*both, activation), inputs, rng, compiled)
        assert msf.explain(ops.gated_activation, *inputs).backend == "vendor"


@pytest.mark.parametrize(
    ("mode", "table", "dtype"), [(0, (2, 3, 4, 8), ms.float16), (1, (1, 3, 1, 8), ms.float32)]
)
def test_rotary_gives_its_tables_their_gradients(compiled, mode, table, dtype):
    def rotate(x, cos, sin):
        return ops.rotary_position_embedding(x, cos, sin, mode)

    rng = np.random.default_rng(0)
    inputs = [normal(rng, (2, 3, 4, 8), ms.float16), *(normal(rng, table, dtype) for _ in range(2))]
    with as_if_on("Ascend"):
        check(rotate, lambda *given: rotary(*given, mode), inputs, rng, compiled)
    assert set(calls) == {"rotary_position_embedding"}


@pytest.mark.parametrize(
    ("shape", "table_rows", "mode", "want"),
    [
        ((2, 5, 3, 16), (2, 5, 1), 0, "vendor"),
        ((2, 5, 3, 16), (2, 5, 1), 1, "fallback"),
        ((2, 3, 5, 16), (1, 1, 5), 1, "vendor"),
        ((2, 30, 5, 16), (1, 1, 5), 0, "fallback"),
        ((1000, 5, 3, 16), (1, 5, 1), 0, "fallback"),
        ((2, 5, 3, 896), (1, 5, 1), 0, "fallback"),
        ((2, 5, 3, 16), (1, 1, 1), 0, "fallback"),
    ],
)
def test_shapes_that_the_vendors_rotary_takes(shape, table_rows, mode, want):
    x, table = tensor(np.ones(shape)), tensor(np.ones((*table_rows, shape[3])))
    with as_if_on("Ascend"):
        assert msf.explain(ops.rotary_position_embedding, x, table, table, mode).backend == want


def check_attention(
    rng, lengths, mask_axes, bias_axes, compiled=lambda f: f, size=16, dtype=ms.float16, **options
):
    """Axes are those of the scores that a mask or a bias does not broadcast along."""
    sizes = {"B": 2, "H": 4, "Q": lengths[0], "K": lengths[1], "1": 1}
    layout, causal, scale = options["layout"], options["causal"], options.get("scale")

    def operand(heads, length):
        shape = [{"B": 2, "H": heads, "S": length, "D": size}[axis] for axis in layout]
        return normal(rng, shape, dtype)

    q, k, v = operand(4, lengths[0]), operand(2, lengths[1]), operand(2, lengths[1])
    mask = bias = None
    if mask_axes is not None:
        mask = np.asarray(rng.random([sizes[axis] for axis in mask_axes]) < 0.5)
        mask[(0,) * (mask.ndim - 1)] = True  # So some query has no key.
    if bias_axes is not None:
        bias = normal(rng, [sizes[axis] for axis in bias_axes])
    blocked = tensor(mask, ms.bool_)

    def attend(q, k, v, bias):
        return ops.attention(q, k, v, blocked, bias, causal=causal, scale=scale, layout=layout)

    def meaning(q, k, v, bias):
        return reference.attention(q, k, v, mask, bias, **options)

    y = check(attend, meaning, [q, k, v, bias], rng, compiled, 8 * lengths[0] * lengths[1])
    assert not y[meaning(*exact([q, k, v, bias]))[0] == 0].any()
    return msf.explain(ops.attention, q, k, v, blocked, bias, layout=layout)


axes = st.sampled_from([None, "K", "QK", "Q1", "HQK", "B11K", "11QK", "B1QK", "BHQK"])
attention_options = st.fixed_dictionaries(
    {
        "layout": st.sampled_from(LAYOUTS),
        "causal": st.sampled_from([False, "top_left", "bottom_right"]),
        "scale": st.sampled_from([None, -0.125]),
    }
)
lengths = st.sampled_from([(5, 5), (3, 7), (7, 3)])


@given(generators, lengths, axes, attention_options)
def test_flash_attention(rng, lengths, mask_axes, options):
    with as_if_on("Ascend"):
        assert "flash" in check_attention(rng, lengths, mask_axes, None, **options).reason
    assert calls[0].startswith("flash_attention_score")


@pytest.mark.parametrize(
    ("lengths", "mask_axes", "causal", "layout", "sparse_mode"),
    [
        ((5, 5), None, "top_left", "BHSD", 2),
        ((3, 7), None, "bottom_right", "BSHD", 3),
        ((7, 3), None, "bottom_right", "BHSD", 0),
        ((5, 5), "B11K", "top_left", "SBHD", 0),
    ],
)
def test_causal_flash_attention(compiled, lengths, mask_axes, causal, layout, sparse_mode):
    rng = np.random.default_rng(0)
    with as_if_on("Ascend"):
        check_attention(rng, lengths, mask_axes, None, compiled, causal=causal, layout=layout)
    assert set(calls) == {f"flash_attention_score {sparse_mode}"}


@given(generators, lengths, axes, axes, attention_options)
def test_products_where_flash_does_not_fit(rng, lengths, mask_axes, bias_axes, options):
    size = 16 if bias_axes else 24
    with as_if_on("Ascend"):
        found = check_attention(rng, lengths, mask_axes, bias_axes, size=size, **options)
    assert (found.backend, calls) == ("vendor", [])


@pytest.mark.parametrize("dtype", [ms.float16, ms.float32], ids=str)
def test_products_in_a_graph(compiled, dtype):
    rng, options = np.random.default_rng(0), {"causal": "bottom_right", "layout": "BSHD"}
    with as_if_on("Ascend"):
        found = check_attention(rng, (7, 3), "B11K", "HQK", compiled, dtype=dtype, **options)
    assert "products" in found.reason


@pytest.mark.parametrize(("bias", "want"), [(-65504, 2), (-np.inf, 0)])
def test_products_with_a_whole_row_far_down(bias, want):
    q, v = tensor(np.full((1, 1, 2, 16), 4), ms.float16), np.ones((1, 1, 2, 16)) * [[1], [3]]
    with as_if_on("Ascend"):
        y = ops.attention(q, -q, tensor(v, ms.float16), bias=tensor([bias] * 2, ms.float16))
    assert (exact(y) == want).all()


def attention_on(dtype, size):
    q = tensor(np.ones((1, 2, 3, size)), dtype)
    return msf.explain(ops.attention, q, q, q).backend


@pytest.mark.parametrize("target", [ASCEND], ids=["ascend"])
def test_what_stays_ours_on_ascend(target):
    shadows, x = [parameter([1, 2])], tensor([3, 4])
    with target.selected(), as_if_on("Ascend", target):
        assert attention_on(ms.float16, 64) == msf.explain(ops.gelu, x).backend == target.name
        with msf.use_backend("auto"):
            assert attention_on(ms.float16, 64) == msf.explain(ops.gelu, x).backend == "vendor"
            assert attention_on(ms.float32, 64) == "vendor"
            assert attention_on(ms.float64, 64) == "fallback"
            assert msf.explain(ops.gelu, x.double()).backend == "fallback"
            assert msf.explain(ops.ema_update, shadows, [x], 0.5).backend == target.name
            assert msf.explain(ops.clip_by_global_norm, [x]).backend == target.name


def test_older_npus_lack_them(monkeypatch):
    with as_if_on("Ascend"):
        assert attention_on(ms.float16, 64) == "vendor"
        monkeypatch.setattr(devices, "ascend_chip", lambda: "ascend910")
        assert attention_on(ms.float16, 64) == "fallback"


class Written(nn.Cell):
    def construct(self, x):
        return 0.5 * x * (1 + ms.ops.erf(x / 2**0.5))


def test_fuse_leaves_the_vendors_cells():
    theirs = [nn.LayerNorm((8,)), nn.GELU(), mint.nn.LayerNorm(8), mint.nn.GELU()]
    model = nn.CellList([*theirs, Written(), nn.MultiheadAttention(32, 2)])
    model.function = mint.nn.functional.gelu
    with as_if_on("Ascend", stand_ins=False):
        report = msf.fuse(model)
    assert list(report.fused) == ["4", "5"]
    assert sorted(report.skipped) == ["0", "1", "2", "3", "function"]
    assert all("vendor's" in reason for reason in report.skipped.values())


@pytest.mark.parametrize("target", [ASCEND], ids=["ascend"])
def test_native_fuses_them(target):
    with target.selected(), as_if_on("Ascend", target):
        assert not msf.fuse(nn.SequentialCell(nn.LayerNorm((8,)), nn.GELU())).skipped
