"""What a week-long job relies on."""

import ctypes
import platform
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import numpy as np
import pytest

from mindspore_fused import ops
from mindspore_fused._catalog import SAMPLES
from mindspore_fused._probes import calls, probe
from tests import reference
from tests.backends import BEST_CPU
from tests.numeric import assert_close, exact, normal, parameter, tensor
from tests.processes import python
from tests.raw import InProcess, launch

LARGE = [sample for samples in SAMPLES.values() for sample in samples.large]


def bits_of(entry_points, samples=LARGE):
    made = [
        call for sample in samples for call in calls(InProcess(entry_points), sample, "float32")
    ]
    return [hash(result.tobytes()) for call in made for result in call.results.values()]


class AtSeveralThreadCounts(InProcess):
    def __init__(self, backend):
        super().__init__(backend.entry_points)
        self._library = backend.library

    def run(self, kernel, inputs, outputs):
        length, found = kernel.list_length(len(inputs)), []
        slots = kernel.flat_inputs(length) + kernel.flat_outputs(length)
        for threads, given in ((1, deepcopy(inputs)), (2, deepcopy(inputs)), (7, inputs)):
            self._library.SetThreadCount(threads)
            results = super().run(kernel, given, outputs)
            kept = [x for s, x in zip(slots, [*given, *results]) if s.argument.role != "workspace"]
            found.append([hash(x.tobytes()) for x in kept if isinstance(x, np.ndarray)])
        assert found[0] == found[1] == found[2] != [], kernel.name
        return results


@pytest.mark.parametrize("name", SAMPLES)
def test_same_bits_at_any_thread_count(cpu_backend, name):
    assert SAMPLES[name].large
    try:
        for sample in SAMPLES[name].large:
            probe(AtSeveralThreadCounts(cpu_backend.backend), sample, "float32")
    finally:
        cpu_backend.backend.library.SetThreadCount(0)


def test_kernels_from_several_threads():
    entry_points = BEST_CPU.backend.entry_points
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(bits_of, [entry_points] * 4)) == [bits_of(entry_points)] * 4


def test_ops_from_several_python_threads():
    def work(seed):
        rng = np.random.default_rng(seed)
        for width in range(500, 650):  # Threads collide most when MindSpore first meets a shape.
            x, shadow = normal(rng, (20, width)), parameter(np.zeros((20, width)))
            ops.ema_update([shadow], [ops.layer_norm(x, width)], 0.5)
            assert_close(shadow, reference.layer_norm(exact(x))[0] / 2)

    with BEST_CPU.running("EmaUpdate", "LayerNorm"), ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_use_after_fork():
    """Some children are born while the pool is at work."""
    python(
        """
        import os, threading
        from tests.runtime.test_safety import BEST_CPU, SAMPLES, bits_of
        library, is_done = BEST_CPU.backend.entry_points, False
        threaded = [SAMPLES["ema"].large[0].but(shapes=[(5,), (300001,), (70000,)])]
        want = bits_of(library, threaded)
        def keep_busy():
            while not is_done:
                bits_of(library, threaded)
        thread = threading.Thread(target=keep_busy)
        thread.start()
        statuses = []
        for _ in range(10):
            if (child := os.fork()) == 0:
                os._exit(bits_of(library, threaded) != want)
            statuses.append(os.waitpid(child, 0)[1])
        is_done = True
        assert statuses == [0] * 10
        """,
        timeout=120,
        MINDSPORE_FUSED_THREADS="4",
    )


def test_clean_exit_with_work_in_flight():
    done = python(
        """
        model = ms.nn.SequentialCell(ms.nn.Dense(512, 512), ms.nn.LayerNorm((512,)))
        ema, report = msf.nn.EMA(model), msf.fuse(model)
        ema.update()
        assert report.fused
        unread = [model(ms.ops.ones((2000, 512))) for _ in range(5)]
        """,
        timeout=120,
        MINDSPORE_FUSED_THREADS="4",
        MINDSPORE_FUSED_BACKEND="native",
    )
    assert "Error" not in done.stderr
    assert "terminate" not in done.stderr


@pytest.mark.parametrize("mode", ["PYNATIVE_MODE", "GRAPH_MODE"])
def test_no_growth_over_10000_steps(mode):
    done = python(f"""
        ms.set_context(mode=ms.{mode})
        w, v, s = (ms.Parameter(np.ones((1, 1, 8, 8), np.float32), name) for name in "wvs")
        class Step(ms.nn.Cell):
            def construct(self, rate):
                g = msf.ops.gelu(msf.ops.layer_norm(msf.ops.attention(w, w, w), 8))
                msf.ops.lars_update((w,), msf.ops.clip_by_global_norm((g,)), (v,), rate)
                msf.ops.ema_update((s,), (w,), rate)
                return g
        def peak_after(steps, step=Step()):
            for i in range(steps):
                step(ms.Tensor(1 / (i + 2))).asnumpy()
            return peak_kb()
        warm = peak_after(4000)  # MindSpore keeps its last 9,000 or so eager Custom calls.
        print(peak_after(10000) - warm)
        backend = msf._runtime.devices.backend_for("CPU")
        for kernel in "AttentionBHSD LayerNorm Gelu ClipByGlobalNorm LarsUpdate EmaUpdate".split():
            assert backend.launches(kernel) == 14000, kernel
    """)
    assert int(done.stdout.split()[-1]) < 2000  # In kB, so 200 bytes a step would fail.


def test_floating_point_state_is_left_alone(cpu_backend):
    libm, library = ctypes.CDLL("libm.so.6"), cpu_backend.backend.entry_points
    upward = {"x86_64": 0x800, "aarch64": 0x400000}[platform.machine()]
    x, y = np.random.default_rng(0).standard_normal((2, 300, 500), np.float32)
    x[0, :3] = 1e-40, np.inf, 3e38
    eps, before, after = (
        np.array(1e-5, np.float32),
        *(ctypes.create_string_buffer(64) for _ in "ab"),
    )
    assert launch(library, "LayerNorm", x, None, None, eps, y) == 0
    want = y.tobytes()
    libm.fesetround(upward)
    try:
        libm.feclearexcept(-1)
        libm.fegetenv(before)
        launch(library, "LayerNorm", x, None, None, eps, y)
        libm.fegetenv(after)
    finally:
        libm.fesetround(0)
    assert after.raw == before.raw
    assert y.tobytes() == want


def test_allocation_failure_is_an_error():
    done = python("""
        import resource
        from tests.backends import BEST_CPU
        from tests.raw import huge_zeros, launch
        library, row = BEST_CPU.backend.entry_points, huge_zeros((1, 2**30), np.float16)
        pages = int(open("/proc/self/statm").read().split()[0])
        resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 2**30, -1))
        assert launch(library, "LayerNorm", row, None, None, 1e-5, row) == 2
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
        assert msf.ops.gelu(x).asnumpy()[0] > 0.84
    """)
    assert "LayerNorm: out of memory" in done.stderr


def test_limit_on_tensors_in_a_call():
    one = np.ones(1, np.float32)
    shadows, library = list(np.zeros((65537, 1), np.float32)), BEST_CPU.backend.entry_points
    assert launch(library, "EmaUpdate", *shadows, *[one] * 65537, 1.0, one) == 1
    assert not np.any(shadows)
    assert launch(library, "EmaUpdate", *shadows[1:], *[one] * 65536, 1.0, one) == 0
    assert np.all(shadows[1:])
    with pytest.raises(ValueError, match="x has 65537 tensors, and a call takes 65536"):
        ops.clip_by_global_norm([tensor([1])] * 65537)


def test_empty_tensor_with_absurd_sizes(cpu_backend):
    empty = np.zeros((0, 2**40), np.float32)
    assert (
        launch(cpu_backend.backend.entry_points, "LayerNorm", empty, None, None, 1e-5, empty) == 0
    )
    empty = np.zeros((0, 2**50), np.float32)
    assert (
        launch(cpu_backend.backend.entry_points, "LayerNorm", empty, None, None, 1e-5, empty) == 1
    )
