"""The backends that the op suite runs on. A new one is one more line in BACKENDS."""

import ctypes
import sys
from contextlib import contextmanager, nullcontext
from functools import cache, cached_property, partial
from unittest import mock

import mindspore as ms
import pytest
from mindspore.nn.cell import _pynative_executor

import mindspore_fused as msf
from mindspore_fused._runtime import ascend, ascend_glue, cpu, cuda, devices
from tests.builds import built
from tests.processes import ROOT

_VERSIONS = f"{ms.__version__}-{sys.implementation.cache_tag}"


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
        if self.is_native and (lacking := [k for k in kernels if not self.backend.has(k)]):
            assert isinstance(self, Emulated), f"there is no {lacking[0]} kernel"
            pytest.skip(f"{self.name} has no {lacking[0]} kernel")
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


class Emulated(Target):
    """`chip` is a CUDA architecture, or a count of cube cores."""

    def __init__(self, name, chip):
        super().__init__(name, self._make_backend)
        self._chip = chip

    def _emulate(self, blocks=2**62):
        self.backend.library.Emulate(self._chip, ctypes.c_int64(blocks))

    def selected(self):
        self._emulate()
        return super().selected()

    @contextmanager
    def ends_only(self):
        self._emulate(blocks=1)
        yield
        self._emulate()


class EmulatedCuda(Emulated):
    def _make_backend(self):
        return cuda.CudaBackend(self.name, built("msf_cuda_emulated"))

    def has_attention(self, dtype, head_size, has_bias=False):
        return head_size <= 128


_GLUE_BUILD = ROOT / "build" / f"glue-{_VERSIONS}"


@cache
def _glue_on_cpu():
    module = ascend_glue.load(ROOT / "csrc", _GLUE_BUILD, "CPU")

    # On Ascend every op waits its turn in the launch queue. CPU ops go round it.
    def launch(*args):
        module.launch(*args)
        _pynative_executor.sync()

    return mock.Mock(wraps=module, launch=launch)


class EmulatedAscend(Emulated):
    def _make_backend(self):
        path, stamp = built("msf_ascend_emulated"), _GLUE_BUILD / "graphs_passed"
        backend = ascend.AscendBackend(self.name, path, _glue_on_cpu(), stamp)
        backend.record_graphs(have_passed=True)
        return backend

    def has_attention(self, dtype, head_size, has_bias=False):
        return dtype != ms.float32 and head_size in (64, 128) and not has_bias


FALLBACK = Target("fallback")
CPUS = [Target(isa, partial(cpu.CpuBackend, isa)) for isa in cpu.instruction_sets()]
BEST_CPU = CPUS[0]
CUDA, OLD_CUDA = EmulatedCuda("cuda-sm80", 80), EmulatedCuda("cuda-sm75", 75)
ASCEND = EmulatedAscend("ascend-b1", 24)

BACKENDS = [
    FALLBACK,
    *CPUS,
    CUDA,
    ASCEND,
]
HUGE_BACKENDS = [BEST_CPU, CUDA, ASCEND]
