"""The backends that the op suite runs on. A new one is one more line in BACKENDS."""

import ctypes
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from unittest import mock

import mindspore_fused as msf
from mindspore_fused._runtime import cpu, cuda, devices
from tests.builds import built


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

    def has_attention(self, dtype, head_size, has_bias=False):
        """Whether a kernel is promised for such a call."""
        return True


class EmulatedCuda(Target):
    def __init__(self, architecture):
        name = f"cuda-sm{architecture}"
        super().__init__(name, lambda: cuda.CudaBackend(name, built("msf_cuda_emulated")))
        self._architecture = architecture

    def _emulate(self, blocks=2**62):
        self.backend.library.Emulate(self._architecture, ctypes.c_int64(blocks))

    def selected(self):
        self._emulate()
        return super().selected()

    @contextmanager
    def ends_only(self):
        self._emulate(blocks=1)
        yield
        self._emulate()

    def has_attention(self, dtype, head_size, has_bias=False):
        return head_size <= 128


FALLBACK = Target("fallback")
CPUS = [Target(isa, partial(cpu.CpuBackend, isa)) for isa in cpu.instruction_sets()]
BEST_CPU = CPUS[0]
CUDA, OLD_CUDA = EmulatedCuda(80), EmulatedCuda(75)

BACKENDS = [
    FALLBACK,
    *CPUS,
    CUDA,
]
HUGE_BACKENDS = [BEST_CPU, CUDA]
