"""Calls that `check` does not make: on views, under amp, and at the edges of bfloat16."""

import mindspore as ms
import numpy as np
import pytest

import mindspore_fused as msf
from mindspore_fused import _check
from mindspore_fused.benchmark import contest, workloads
from tests import reference
from tests.emulators.gpu_plugin import device as gpu
from tests.numeric import (
    assert_all_close,
    assert_close,
    exact,
    gradients,
    normal,
    parameter,
    tensor,
)

RNG = np.random.default_rng(0)


@pytest.mark.skipif(ms.__version__.startswith("2.7."), reason="there `assign` accepts a view")
@pytest.mark.parametrize("dtype", [ms.float32, ms.float16, ms.int32, ms.int64], ids=str)
def test_a_reshaped_target_is_refused(dtype):
    shadow = parameter(np.zeros(6), dtype)
    shadow.set_data(tensor(np.ones((2, 3)), dtype).reshape(6))
    with pytest.raises(ValueError, match="is a view"):
        msf.ops.ema_update([shadow], [tensor(np.zeros(6), dtype)], 0.5)


def test_checking_a_new_target_does_not_wait():
    param = tensor([3.0, 5.0, 7.0])
    msf.ops.ema_update([parameter([1, 1, 1])], [param], 0.5)
    shadow = parameter([1, 1, 1])
    with gpu.running("EmaUpdate"), gpu.traffic() as traffic:
        msf.ops.ema_update([shadow], [param], 0.5)
    assert (traffic.downloads, traffic.waits) == (0, 0)
    assert_close(shadow, [2, 3, 4])


def test_amp_casts_neither_a_setting_nor_a_target():
    shadow, param = parameter([1 + 2**-20]), parameter([10001])

    class Step(ms.nn.Cell):
        def construct(self):
            msf.ops.ema_update([shadow], [param], 0.9999)

    with gpu.running("EmaUpdate"):
        Step().to_float(ms.float16)()
    assert_close(shadow, [2])


def test_bfloat16_gradients_of_both_results():
    """`check` leaves the second result unused, and so has to skip this."""
    x, residual, dy, dsum = (normal(RNG, (3, 16), ms.bfloat16) for _ in range(4))
    with gpu.running("LayerNormGrad"):
        got = gradients(msf.ops.residual_layer_norm, [x, residual], (dy, dsum))
    want = reference.layer_norm(exact(x) + exact(residual))[1](exact(dy))[0] + exact(dsum)
    assert_all_close(got, [want, want], arithmetic=2**-7)


def test_check_skips_only_what_mindspore_cannot_run():
    """The fallback's values mean nothing here, but its errors do."""
    firsts = {w.op: w for w in reversed(workloads.CHECKS) if w.dtype == "bfloat16"}
    for name in ("gelu", "ema_update", "residual_layer_norm"):
        for route, kind in (("kernel", "fused"), ("fallback", "fallback")):
            for mode in contest.MODES:
                outcome = contest.Contest(firsts[name], calls=1).checked_side(f"{kind} {mode}")
                has_failed = isinstance(outcome, str) and outcome.startswith("failed")
                is_skipped = _check._why_beyond_mindspore(firsts[name], route, mode) is not None
                assert has_failed == is_skipped, (name, route, mode, outcome)
