"""The variants are all that Arm and the check on first use run, so they must miss nothing."""

import inspect
import itertools

import numpy as np
import pytest

import mindspore_fused as msf
from mindspore_fused._catalog import OPS, SAMPLES, SIGNATURES
from mindspore_fused._catalog._sample import FLOATS
from mindspore_fused._probes import Mismatch, is_accepted, probe
from mindspore_fused.benchmark import workloads
from tests.backends import BEST_CPU
from tests.raw import InProcess, launch, recorded_calls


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

    def launch(self, kernel, args):
        if launch(self._entry_points, kernel.name, *args) != 0:  # Such as a loss scale of 0.
            raise Mismatch(self._entry_points.last_error())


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
    assert not is_caught(Misreading(setting, lambda v: v), name), "a kernel is wrong to begin with"
    variants = SETTINGS[name, setting].variants
    changes = {"0": lambda v: v * 0, "1": lambda v: v * 0 + 1}
    if variants:
        changes = {
            f"{other} for {meant}": lambda v, meant=meant, other=other: other if v == meant else v
            for meant, other in itertools.permutations(variants, 2)
        }
    for read, change in changes.items():
        assert is_caught(Misreading(setting, change), name), f"no variant sees {setting} = {read}"


@pytest.mark.parametrize("name", ["ema", "copy"])
def test_plain_and_integer_copies_are_reached(name):
    first = SAMPLES[name].variants[0].kernels[0]
    made = [args for _, kernel, args in recorded_calls() if kernel is first]
    assert {args[-2] for args in made} >= {0.0, 1.0}
    assert {a.itemsize for a in made[0] if np.ndim(a) and a.dtype.kind != "f"} == {1, 2, 4, 8}


@pytest.mark.parametrize("op", OPS)
def test_checks_set_every_argument_of_the_function(op):
    """The variants reach the kernels. Only these reach the function, its bprop and its fallback."""
    checks = [workload for workload in workloads.CHECKS if workload.op == op]
    forward, usual = checks[0].forward, checks[0].shapes()
    for name, parameter in inspect.signature(getattr(msf.ops, op)).parameters.items():
        given = [{**OPS[op].settings(w.shape), **w.options}.get(name, ...) for w in checks]
        if parameter.annotation == "None":  # It has one value, and is there because stock has it.
            continue
        if name in usual and parameter.default is None:
            assert None in given, f"no case in cases.checks leaves out {name}"
        elif name not in forward.inputs or forward.inputs[name].role != "tensor":
            assert set(given) - {..., parameter.default}, f"no case in cases.checks sets {name}"
