"""LayerNorms and GELUs that are spelled out in small ops."""

from functools import partial

import mindspore as ms
import numpy as np
import pytest

import mindspore_fused as msf
from tests.backends import BEST_CPU
from tests.fusion import converted
from tests.numeric import assert_all_close, assert_close, exact, normal

X, DY = (normal(np.random.default_rng(i), (2, 5, converted.WIDTH)) for i in range(2))


@pytest.mark.parametrize(
    ("make", "kernel"),
    [
        (converted.Module3, "LayerNorm"),
        (converted.WithCast, "LayerNorm"),
        (converted.Bare, "LayerNorm"),
        (converted.Nested, "LayerNorm"),
        (converted.LayerNorm, "Gelu"),
        (converted.TanhForm, "Gelu"),
    ],
)
def test_recognised(mode, make, kernel):
    cell = make()

    def weighted(x):
        return cell(x) * DY

    ms.set_context(mode=ms.PYNATIVE_MODE)
    out, (dx, dweights) = ms.value_and_grad(weighted, 0, cell.trainable_params())(X)
    ms.set_context(mode=mode)
    report = msf.fuse(cell)
    assert (list(report.fused), report.skipped) == ([""], {})
    with BEST_CPU.running(kernel, "Affine" * bool(dweights) + f"{kernel}Grad"):
        got, (got_dx, got_dweights) = ms.value_and_grad(weighted, 0, cell.trainable_params())(X)
        assert_all_close([got, got_dx, *got_dweights], exact([out, dx, *dweights]), arithmetic=2e-5)


@pytest.mark.parametrize(
    ("make", "kernel"),
    [
        (converted.Module3, "LayerNorm"),
        (converted.WithCast, "LayerNorm"),
        (converted.LayerNorm, "Gelu"),
    ],
)
def test_dtype_of_the_result_is_kept(make, kernel):
    cell, x = make(), X.astype(ms.float16)
    want = cell(x)
    assert msf.fuse(cell).fused
    with BEST_CPU.running(kernel):
        assert cell(x).dtype == want.dtype
        assert_close(cell(x), exact(want), arithmetic=3e-3)


def test_epsilon_is_kept():
    cell = converted.Module3()
    want = exact(cell(X * 1e-6))
    assert msf.fuse(cell).fused
    with BEST_CPU.running("LayerNorm"):
        assert_close(cell(x=X * 1e-6), want, arithmetic=2e-5)


def test_parameters_shared_between_layers():
    shared = converted.vector(1), converted.vector(2)
    model = ms.nn.SequentialCell([converted.Module3(shared=shared) for _ in range(2)])
    names, want = list(model.parameters_dict()), exact(model(X))
    assert len(msf.fuse(model).fused) == 2
    assert list(model.parameters_dict()) == names
    with BEST_CPU.running("LayerNorm"):
        assert_close(model(X), want, arithmetic=2e-5)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (partial(converted.Module3, axis=1), "formula differs"),
        (partial(converted.Module3, axis=2), "formula differs"),  # The last one only at rank 3.
        (converted.Unbiased, "formula differs"),
        (converted.EpsOutside, "formula differs"),
        (converted.Clamped, "formula differs"),
        (converted.RootMeanSquare, "formula differs"),
        (partial(converted.LayerNorm, root_two=1.41), "other values on probes"),
        (converted.Branching, None),
    ],
)
def test_look_alike_is_left_alone(make, reason):
    cell = make()
    before = type(cell)
    report = msf.fuse(cell)
    assert (type(cell), report.fused) == (before, {})
    assert reason in report.skipped[""] if reason else not report.skipped
