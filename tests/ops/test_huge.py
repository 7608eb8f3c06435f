"""Offsets past 32 bits. Only the end of each tensor has memory of its own, and is checked."""

import math

import numpy as np
import pytest

from mindspore_fused._catalog import SAMPLES
from mindspore_fused._probes import calls, is_accepted, output_specs
from tests.backends import HUGE_BACKENDS
from tests.raw import InProcess, huge_zeros

HUGE = [sample for samples in SAMPLES.values() for sample in samples.huge]


def end_of(sample):
    """The sample with a first axis of 1."""
    if sample.length:
        return sample.but(shapes=[(1,)])
    first_input = next(iter(sample.kernels[0].inputs.values()))
    axis = first_input.dims.split()[0]
    return sample.but(**{axis.lstrip("*"): (1,) if axis[0] == "*" else 1})


class Stretching(InProcess):
    """Runs a call on the end of a sample as one on the whole, with zeros before that end."""

    def __init__(self, entry_points, sample):
        super().__init__(entry_points)
        self._sample, self.largest = sample, 0

    def _stretched(self, end, spec):
        if not isinstance(end, np.ndarray) or spec.shape in (None, end.shape):
            return end
        self.largest = max(self.largest, math.prod(spec.shape))
        whole = huge_zeros(spec.shape, spec.dtype)
        whole[-1:] = end
        return whole

    def run(self, kernel, inputs, outputs):
        sample = self._sample
        specs = [sample.spec(kernel, slot, "float16") for slot in kernel.flat_inputs(sample.length)]
        specs += output_specs(sample, kernel, "float16")
        ends = [*inputs, *(np.zeros(2**22 if s is None else s, dtype) for s, dtype in outputs)]
        wholes = list(map(self._stretched, ends, specs))
        self.launch(kernel, wholes)
        for end, whole in zip(ends, wholes):
            if whole is not end:
                end[:] = whole[-1:]
        return ends[len(inputs) :]


@pytest.mark.parametrize("name", SAMPLES)
def test_every_op_has_a_huge_sample(name):
    assert SAMPLES[name].huge


@pytest.mark.parametrize("target", HUGE_BACKENDS, ids=lambda target: target.name)
@pytest.mark.parametrize("sample", HUGE, ids=lambda sample: sample.kernels[0].name)
def test_huge(target, sample):
    if not is_accepted(target.backend.entry_points, sample, "float16"):
        pytest.skip("this backend has no such kernel")
    device, end = Stretching(target.backend.entry_points, sample), end_of(sample)
    with target.ends_only():
        for call in calls(device, end, "float16"):
            for slot, want in call.expected(end.length):
                # Of a sum over the rows, an emulator's last block makes only the last columns.
                checked = slice(None) if want.shape[:1] == (1,) else slice(-1, None)
                got = call.results[slot].ravel()[checked]
                np.testing.assert_allclose(got, want.ravel()[checked], rtol=2**-10, atol=1e-5)
    assert device.largest > 2**31
