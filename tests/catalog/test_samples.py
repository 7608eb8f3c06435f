"""The variants are all that Arm and the check on first use run, so they must miss nothing."""

import numpy as np
import pytest

from mindspore_fused._catalog import SAMPLES, SIGNATURES
from mindspore_fused._catalog._sample import FLOATS
from mindspore_fused._probes import Mismatch, is_accepted, probe
from tests.backends import BEST_CPU
from tests.raw import InProcess, recorded_calls


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", SAMPLES)
def test_variants_match_float64(native_backend, name, dtype):
    backend = native_backend.backend
    taken = [v for v in SAMPLES[name].variants if is_accepted(backend.entry_points, v, dtype)]
    assert taken or not backend.name.startswith("cpu")
    with native_backend.selected():
        assert [backend.probe_device.fault(v, dtype) for v in taken] == [None] * len(taken)


@pytest.mark.parametrize("name", SIGNATURES)
def test_optional_inputs_are_there_and_absent(name):
    kernel, seen = SIGNATURES[name], set()
    for sample, called, args in recorded_calls():
        if called is kernel:
            slots = kernel.flat_inputs(sample.length)
            seen |= {(slot.name, arg is None) for slot, arg in zip(slots, args)}
    optional = [name for name, argument in kernel.inputs.items() if argument.is_optional]
    assert {(name, False) for name in kernel.inputs} | {(name, True) for name in optional} == seen


class Misreading(InProcess):
    """Stands for a kernel that gets one setting wrong."""

    def __init__(self, setting, change):
        super().__init__(BEST_CPU.backend.entry_points)
        self._setting, self._change = setting, change

    def run(self, kernel, inputs, outputs):
        slots = kernel.flat_inputs(kernel.list_length(len(inputs)))
        given = [
            self._change(value) if slot.name == self._setting and value is not None else value
            for slot, value in zip(slots, inputs)
        ]
        return super().run(kernel, given, outputs)


def is_caught(device, name):
    try:
        for variant in SAMPLES[name].variants:
            probe(device, variant, "float32")
    except Mismatch:
        return True
    return False


SETTINGS = {
    (name, setting): argument
    for name, samples in SAMPLES.items()
    for variant in samples.variants
    for kernel in variant.kernels
    for setting, argument in kernel.inputs.items()
    if argument.role == "setting"
}


@pytest.mark.parametrize(("name", "setting"), SETTINGS)
def test_each_setting_changes_a_result(name, setting):
    assert not is_caught(Misreading(setting, lambda value: value), name)
    variants = SETTINGS[name, setting].variants
    for meant in variants:
        for other in set(variants) - {meant}:
            assert is_caught(
                Misreading(setting, lambda v, m=meant, o=other: o if v == m else v), name
            )
    if not variants:
        assert is_caught(Misreading(setting, lambda value: value * 0), name)
        assert is_caught(Misreading(setting, lambda value: value * 0 + 1), name)


@pytest.mark.parametrize("name", ["ema", "copy"])
def test_plain_and_integer_copies_are_reached(name):
    first = SAMPLES[name].variants[0].kernels[0]
    made = [args for _, kernel, args in recorded_calls() if kernel is first]
    assert {args[-2] for args in made} >= {0.0, 1.0}
    assert {a.itemsize for a in made[0] if np.ndim(a) and a.dtype.kind != "f"} == {1, 2, 4, 8}
