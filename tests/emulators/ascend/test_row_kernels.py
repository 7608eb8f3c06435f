"""What only the Ascend kernels have: several rows in a tile, and a shorter fit for 16-bit GELU."""

import ctypes

import numpy as np
import pytest

from mindspore_fused._catalog import SAMPLES
from mindspore_fused._catalog.gelu import gelu
from mindspore_fused._entry_points import EntryPoints
from mindspore_fused._probes import probe
from tests.builds import built
from tests.raw import InProcess, launch


@pytest.fixture
def on_two_cores():
    library = ctypes.CDLL(str(built("msf_ascend_emulated")))
    library.Emulate(1, ctypes.c_int64(2**62))
    yield EntryPoints(library)
    library.Emulate(24, ctypes.c_int64(2**62))


# Each way to walk over a tile, each depth of a sum, and the widths that need the most memory.
WIDTHS = [5, 64, 65, 96, 128, 512, 513, 768, 1000, 1024, 2048, 2049, 3072, 4096, 4097, 4200]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("width", WIDTHS)
def test_layer_norm_in_full_and_short_tiles(on_two_cores, width, dtype):
    rows = 2 * min(64, 8192 // width) + 3
    sample = SAMPLES["layer_norm"].variants[0].but(rows=(rows,), cols=width)
    probe(InProcess(on_two_cores), sample, dtype)


@pytest.mark.parametrize("width", [5, 768, 4200])
def test_constant_row_without_epsilon_spoils_only_itself(on_two_cores, width):
    x = np.random.default_rng(0).standard_normal((6, width)).astype(np.float32)
    x[1] = 3
    y = np.zeros_like(x)
    assert launch(on_two_cores, "LayerNorm", x, None, None, 0.0, y) == 0
    assert np.isnan(y[1]).all()  # 0 / 0, as in the formula.
    rest = np.delete(x, 1, axis=0).astype(np.float64)
    want = (rest - rest.mean(1, keepdims=True)) / rest.std(1, keepdims=True)
    np.testing.assert_allclose(np.delete(y, 1, axis=0), want, atol=1e-5)


def test_gelu_of_every_float16(on_two_cores):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    y = np.zeros_like(x)
    assert launch(on_two_cores, "Gelu", x, None, 0, y) == 0
    finite = np.isfinite(x)
    want = gelu(x[finite].astype(np.float64))[0]
    np.testing.assert_allclose(y[finite].astype(np.float64), want, rtol=2**-11, atol=6e-7)
    np.testing.assert_array_equal(y[~finite], np.maximum(x[~finite], 0))
