"""The norms' backward kernel where a block of several warps takes several rows."""

import pytest

from mindspore_fused._catalog import rms_norm
from mindspore_fused._catalog.layer_norm import LAYER_NORM_GRAD, SAMPLES
from mindspore_fused._probes import probe
from tests.backends import CUDA
from tests.raw import InProcess


def check(dtype, **changes):
    sample = SAMPLES.variants[0].but(LAYER_NORM_GRAD, **changes)
    with CUDA.running("LayerNormGrad"):
        probe(InProcess(CUDA.backend.entry_points), sample, dtype)


@pytest.mark.parametrize(("dtype", "cols"), [("float16", 520), ("float32", 520), ("float32", 521)])
def test_more_rows_than_blocks(dtype, cols):
    check(dtype, rows=(2048 + 50,), cols=cols)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_rms_norm_with_more_rows_than_blocks(dtype):
    sample = rms_norm.SAMPLES.variants[0].but(rms_norm.RMS_NORM_GRAD, rows=(2048 + 50,), cols=520)
    with CUDA.running("RmsNormGrad"):
        probe(InProcess(CUDA.backend.entry_points), sample, dtype)


def test_mean_far_above_the_spread():
    check("float32", rows=(4,), cols=776, edits={"input": lambda x: x + 2**18})
