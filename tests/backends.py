"""The backends that the op suite runs on. A new one is one more line in BACKENDS."""

from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from unittest import mock

import mindspore_fused as msf
from mindspore_fused._runtime import cpu, devices


class Target:
    """A way to run ops. `load` makes its Backend, and is None for the fallback."""

    def __init__(self, name, load=None):
        self.name = name
        self.is_native = load is not None
        self._load = load or cpu.load

    @cached_property
    def backend(self):
        return self._load()

    @contextmanager
    def selected(self):
        policy = "native" if self.is_native else "fallback"
        with mock.patch.dict(devices.loaded, CPU=self.backend), msf.use_backend(policy):
            yield

    @contextmanager
    def running(self, *kernels):
        """Selects it, and proves that each kernel ran, or for the fallback that none did.

        Read the results inside the block: MindSpore launches late.
        """
        before = [self.backend.launches(name) for name in kernels]
        with self.selected():
            yield
        for name, count in zip(kernels, before):
            assert (self.backend.launches(name) > count) == self.is_native, f"launches of {name}"

    def ends_only(self):
        """Lets an emulator skip the middle of a huge tensor."""
        return nullcontext()


FALLBACK = Target("fallback")
CPUS = [Target(isa, partial(cpu.CpuBackend, isa)) for isa in cpu.instruction_sets()]
BEST_CPU = CPUS[0]

BACKENDS = [
    FALLBACK,
    *CPUS,
]
HUGE_BACKENDS = [BEST_CPU]
