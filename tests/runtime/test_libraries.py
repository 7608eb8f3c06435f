"""A native file that will not do gives one clear message, and right results on the fallback."""

import shutil

import pytest

from mindspore_fused._runtime.libraries import PACKAGE
from tests.processes import python, run

SCRIPT = """
    import sys, warnings
    # An editable install would find the checkout's files for those that the copy lacks.
    sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder)]
    warnings.simplefilter("always")
    for _ in range(2):
        assert np.allclose(msf.ops.gelu(x).asnumpy(), [0.841345, -0.158655], atol=1e-6)
        msf.ops.layer_norm(x, 2).asnumpy()
"""


def truncate(path):
    path.write_bytes(path.read_bytes()[:20000])


def replace_with_another_version(path):
    source = path.with_suffix(".cpp")
    source.write_text('extern "C" int Interface() { return 0; }')
    run("c++", "-shared", "-fPIC", source, "-o", path)


def make_an_unbuilt_checkout(path):
    path.unlink()
    (path.parent.parent / "CMakeLists.txt").touch()


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("libmsf_baseline.so", lambda path: path.unlink(), "libmsf_baseline.so is missing"),
        ("libmsf_baseline.so", truncate, "truncated"),
        ("libmsf_baseline.so", replace_with_another_version, "another version"),
        ("_host.*.so", truncate, "truncated"),
        ("_host.*.so", make_an_unbuilt_checkout, "this checkout is unbuilt"),
    ],
)
def test_damaged_file(tmp_path, pattern, damage, message):
    damage(next(shutil.copytree(PACKAGE, tmp_path / PACKAGE.name).glob(pattern)))
    report = python(SCRIPT, PYTHONPATH=str(tmp_path), MINDSPORE_FUSED_ISA="baseline").stderr
    assert report.count("runs on its slower fallback") == report.count(message) == 1


@pytest.mark.parametrize(("allowed", "warnings"), [(PACKAGE, 0), (f"{PACKAGE}-other", 1)])
def test_whitelist(allowed, warnings):
    report = python(SCRIPT, MS_CUSTOM_AOT_WHITE_LIST=str(allowed)).stderr
    assert report.count("MS_CUSTOM_AOT_WHITE_LIST excludes") == warnings
