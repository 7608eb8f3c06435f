"""Installs the package for Ascend against the stand-in toolkit, and runs what was installed."""

import ctypes
import os
import re
import shutil
import sys

import numpy as np
import pytest

from mindspore_fused._catalog import SAMPLES
from mindspore_fused._entry_points import EntryPoints
from mindspore_fused._probes import is_accepted, probe
from mindspore_fused._runtime.libraries import open_kernels
from tests import raw
from tests.emulators.cann.test_rules import TOOLKIT, complaint
from tests.processes import ROOT, run
from tests.test_install import copy_working_tree

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cann")]

FOR_ASCEND = {
    "ASCEND_HOME_PATH": str(TOOLKIT),
    "MINDSPORE_FUSED_ASCEND": "1",
    "MINDSPORE_FUSED_CUDA": "0",
    "SOC_VERSION": "Ascend910B3",
}
LAUNCH_FAILED = 3  # As in csrc/core/aot.h.


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """The installed folder. Unoptimised, which builds fastest."""
    home = tmp_path_factory.mktemp("cann")
    copy_working_tree(home / "source")
    install = ["install", "--no-deps", "--no-build-isolation", "--no-index", "--no-compile"]
    options = {"cwd": home / "source", "CMAKE_BUILD_TYPE": "None", **FOR_ASCEND}
    run(sys.executable, "-m", "pip", *install, "--target", home / "site", ".", **options)
    yield home / "site" / "mindspore_fused"
    shutil.rmtree(home)


class Device(ctypes.Structure):
    """As in runtime/runtime.h."""

    _fields_ = (
        ("chip", ctypes.c_char_p),
        ("launch_status", ctypes.c_uint32),
        ("last_blocks", ctypes.c_uint32),
    )


@pytest.fixture
def library(package, tmp_path):
    """A copy for each test, because a library asks for the chip only once."""
    return open_kernels(shutil.copyfile(package / "libmsf_ascend.so", tmp_path / "library.so"))


@pytest.fixture
def device(library):
    return Device.in_dll(library, "stand_in_device")


def launch_gelu(library):
    """Returns the status and the error. There is work for every core."""
    entry_points, x = EntryPoints(library), np.ones(2**20, np.float32)
    status = raw.launch(entry_points, "Gelu", x, None, 0, np.zeros_like(x))
    return status, entry_points.last_error()


def test_package_holds_no_by_products(package):
    files = [path.relative_to(package) for path in package.rglob("*") if path.is_file()]
    native = [file for file in files if file.suffix not in (".py", ".pyi", ".typed")]
    assert {file.suffix for file in native if file.parts[0] != "csrc"} == {".so"}
    assert all((ROOT / file).exists() for file in native if file.parts[0] == "csrc")


def test_package_holds_the_glue_and_all_that_it_includes(package):
    pending = {path.relative_to(ROOT / "csrc") for path in ROOT.glob("csrc/ascend/glue/*")}
    assert pending
    seen = set()
    while pending:
        seen.add(name := pending.pop())
        included = re.findall(r'#include "(.+)"', (package / "csrc" / name).read_text())
        pending |= {file for file in included if (ROOT / "csrc" / file).exists()} - seen


WITHOUT_KERNELS = {
    "dense",
    "cross_entropy",
    "linear_cross_entropy",
    "gated",
    "noise",
    "rms_norm",
    "rotary",
}


@pytest.mark.parametrize("op", sorted(set(SAMPLES) - WITHOUT_KERNELS))
def test_installed_kernels_match_float64(library, device, op):
    entry_points = EntryPoints(library)
    accepted = (s for s in SAMPLES[op].variants if is_accepted(entry_points, s, "float16"))
    probe(raw.InProcess(entry_points), next(accepted), "float16")
    assert device.last_blocks > 0


@pytest.mark.parametrize(("chip", "vector_cores"), [(b"Ascend910B1", 48), (b"Ascend910B4", 40)])
def test_work_is_dealt_to_the_cores_of_the_chip_at_hand(library, device, chip, vector_cores):
    device.chip = chip
    assert launch_gelu(library) == (0, "")
    assert device.last_blocks == vector_cores


def test_refused_launch_is_an_error(library, device, capfd):
    device.launch_status = 507015
    error = "CANN refused a launch, with error 507015"
    assert launch_gelu(library) == (LAUNCH_FAILED, error)
    assert f"Gelu: {error}" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("chip", "error"),
    [
        (b"Ascend310P3", "the kernels were built for Ascend910B3, and this chip is Ascend310P3"),
        (b"Ascend910B", "the kernels were built for Ascend910B3, and this chip is Ascend910B"),
        (None, "CANN cannot tell which chip this is"),
    ],
)
def test_wrong_chip_is_an_error(library, device, chip, error):
    device.chip = chip
    assert launch_gelu(library) == (LAUNCH_FAILED, error)


@pytest.mark.parametrize(
    ("generator", "chip", "message"),
    [
        ("Ninja", "Ascend910B3", 'only with -G "Unix Makefiles", not Ninja'),
        ("Unix Makefiles", "Ascend910B", "Set SOC_VERSION to your chip"),
        ("Unix Makefiles", "", "Set SOC_VERSION to your chip"),
    ],
)
def test_wrong_configuration_says_the_cure(tmp_path, generator, chip, message):
    options = ["-G", generator, "-DMSF_ASCEND=ON", "-DMSF_CUDA=OFF", "-DMSF_PYTHON=OFF"]
    environment = {**FOR_ASCEND, "SOC_VERSION": chip}
    done = run("cmake", "-S", ROOT, "-B", tmp_path, *options, check=False, **environment)
    assert message in complaint(done)


def test_build_without_make_says_so(tmp_path):
    environment = {**FOR_ASCEND, "CXX": shutil.which("c++"), "PATH": os.devnull}
    build = ["setup.py", "build_ext", "--build-lib", tmp_path, "--build-temp", tmp_path]
    assert "needs `make`" in complaint(run(sys.executable, *build, check=False, **environment))
