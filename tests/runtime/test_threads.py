"""How many threads the CPU kernels use."""

import pytest

from mindspore_fused._runtime.cpu_quota import cpu_quota
from tests.backends import BEST_CPU, CPUS
from tests.processes import python

V1_PERIOD = {"cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("groups", "files", "want"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 0),
        ("0::/a/b:c", {"a/cpu.max": "200000 100000", "a/b:c/cpu.max": "800000 100000"}, 2),
        ("0::/a", {"a/cpu.max": "max 100000", "b/cpu.max": "100000 100000"}, 0),
        ("5:cpuset:/\n4:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": "400000", **V1_PERIOD}, 4),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", **V1_PERIOD}, 0),
        (None, {}, 0),
    ],
)
def test_quota_of_a_cgroup(tmp_path, groups, files, want):
    written = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (written | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(tmp_path) == want


def test_the_quota_limits_the_threads_unless_a_count_was_chosen():
    library = BEST_CPU.backend.library
    try:
        library.SetCpuQuota(1)
        assert library.ThreadCount() == 1
        library.SetThreadCount(3)
        assert library.ThreadCount() == 3
    finally:
        library.SetThreadCount(0)
        library.SetCpuQuota(cpu_quota())


@pytest.mark.parametrize("target", CPUS, ids=lambda target: target.name)
def test_kernels_have_work_for_64_threads(target):
    """A pool starts only as many helpers as a kernel has tasks, and a child starts a new pool.

    Dense's shape divides into 64 tiles at every vector width. Of a shape that does not, 60 tiles
    in one round rightly beat 66 in two.
    """
    python(
        """
        import os
        from mindspore_fused._catalog import OPS
        from mindspore_fused._probes import calls
        from mindspore_fused._runtime import cpu
        from tests.raw import InProcess

        class Counting(InProcess):
            def launch(self, kernel, args):
                if (child := os.fork()) == 0:
                    super().launch(kernel, args)
                    os._exit(len(os.listdir("/proc/self/task")))
                threads[op, kernel.name] = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

        threads, shapes = {}, {"dense": (768, 1024, 1024), "attention": (2, 12, 256, 64)}
        rows = "layer_norm residual_layer_norm rms_norm gelu bias_gelu gated_activation swiglu"
        for op in [*rows.split(), "dense", "attention"]:
            sample = OPS[op].sample(shapes.get(op, (512, 768)))
            list(calls(Counting(cpu.load().entry_points), sample, "float32"))
        assert set(threads.values()) == {64}, threads
        """,
        MINDSPORE_FUSED_THREADS="64",
        MINDSPORE_FUSED_ISA=target.name,
    )
