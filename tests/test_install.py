"""Each way to install, into a clean environment outside the checkout."""

import re
import shutil
import sys
import tarfile
import tempfile
import zipfile
from functools import partial

import pytest

from tests.processes import ROOT, run

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("install")]

# `mindspore-fused check` with one call of each op. It still runs every variant of the kernels.
SHORT_CHECK = """
from mindspore_fused import cli
from mindspore_fused.benchmark.workloads import CHECKS
CHECKS[:] = {workload.op: workload for workload in reversed(CHECKS)}.values()
raise SystemExit(cli.main(["check"]))
"""


def copy_working_tree(destination):
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard").stdout.split():
        if (ROOT / name).exists():
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, destination / name)


class Sandbox:
    def __init__(self, home):
        self.home, self.bin, self.source = home, home / "venv" / "bin", home / "source"
        # pip builds in temporary folders, whose names a compiler cache must overlook.
        self.run = partial(
            run, cwd=home, MINDSPORE_FUSED_CUDA="0", CCACHE_BASEDIR=tempfile.gettempdir()
        )
        self.run(sys.executable, "-m", "venv", "venv")
        self.run(self.bin / "pip", "install", "build")
        copy_working_tree(self.source)
        git = ["git", "-C", self.source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for command in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
            self.run(*git, *command)

    def install(self, what, **options):
        self.run(self.bin / "pip", "uninstall", "--yes", "mindspore-fused")
        install = "install", "--no-cache-dir", "--no-compile"
        return self.run(self.bin / "pip", *install, what, **options)

    def distribution(self, kind):
        self.run(self.bin / "python", "-m", "build", f"--{kind}", "--outdir", kind, self.source)
        return next((self.home / kind).iterdir())

    def short_check(self, **options):
        self.run(self.bin / "mindspore-fused", "--help")
        script = self.home / "check.py"
        script.write_text(SHORT_CHECK)
        return self.run(self.bin / "python", script, **options)

    def assert_kernels_pass(self):
        assert "fallback" not in self.short_check(MINDSPORE_FUSED_BACKEND="native").stdout


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory):
    home = tmp_path_factory.mktemp("install")
    yield Sandbox(home)
    shutil.rmtree(home)


def test_sdist(sandbox):
    sdist = sandbox.distribution("sdist")
    with tarfile.open(sdist) as archive:
        held = {name.partition("/")[2] for name in archive.getnames()}
    assert {str(path.relative_to(ROOT)) for path in ROOT.glob("csrc/**/*.*")} <= held
    sandbox.install(sdist)
    in_full = sandbox.bin / "mindspore-fused", "check"
    assert "fallback" not in sandbox.run(*in_full, MINDSPORE_FUSED_BACKEND="native").stdout


def test_wheel(sandbox):
    wheel = sandbox.distribution("wheel")
    with zipfile.ZipFile(wheel) as archive:
        assert {"py.typed", "LICENSE"} <= {name.rpartition("/")[2] for name in archive.namelist()}
    sandbox.install(wheel)
    sandbox.assert_kernels_pass()


def test_git_url(sandbox):
    sandbox.install(f"git+{sandbox.source.as_uri()}")
    sandbox.assert_kernels_pass()


def test_without_a_compiler(sandbox):
    sandbox.install(f"git+{sandbox.source.as_uri()}", CXX="no-such-compiler")
    checked = sandbox.short_check(check=False)
    assert checked.returncode == 1
    assert re.search(r"^(\d+) of \1 match float64. 0 ran on kernels", checked.stdout, re.MULTILINE)
    assert "No kernel ran: the package was installed without a C++ compiler" in checked.stdout
    assert checked.stderr.count("installed without a C++ compiler") == 1


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"CXXFLAGS": "-Dparallel_for=+"}, "error: "),
        ({"MINDSPORE_FUSED_CUDA": "yes"}, "MINDSPORE_FUSED_CUDA must be 0 or 1"),
        ({"MINDSPORE_FUSED_ASCEND": "1", "ASCEND_HOME_PATH": ""}, "needs the CANN toolkit"),
        ({"MINDSPORE_FUSED_ASCEND": "1", "CXX": "no-such-compiler"}, "need a C++ compiler"),
    ],
)
def test_failed_build_fails_the_install(sandbox, environment, message):
    done = sandbox.install(f"git+{sandbox.source.as_uri()}", check=False, **environment)
    assert done.returncode != 0
    assert message in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("nvcc", "chosen", "architectures"),
    [
        ("11.8.89", "", "70-real;80"),
        ("12.9.86", "", "70-real;75-real;80-real;90"),
        ("13.0.88", "", "75-real;80-real;90"),
        ("12.0.76", "86", "86"),
    ],
)
def test_cuda_architectures(tmp_path, nvcc, chosen, architectures):
    script = tmp_path / "script.cmake"
    script.write_text(f"""
        set(CMAKE_CUDA_COMPILER_VERSION {nvcc})
        include("{ROOT}/cmake/cuda_architectures.cmake")
        message("${{CMAKE_CUDA_ARCHITECTURES}}")""")
    assert run("cmake", "-P", script, CUDAARCHS=chosen).stderr.strip() == architectures
