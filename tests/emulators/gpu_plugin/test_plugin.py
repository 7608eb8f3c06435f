"""The package under MindSpore's GPU plugin. A process has one device, so pytest runs again."""

import sys
from pathlib import Path

from tests.emulators.gpu_plugin import process
from tests.processes import run

pytestmark = process.needs_plugin


def test_inside():
    files = sorted(Path(__file__).with_name("inside").glob("[!_]*.py"))
    command = sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *files
    run(*command, **process.environment(), MINDSPORE_FUSED_BACKEND="native")


def test_check():
    """It runs every op of the catalog against float64, in each dtype, eager and compiled."""
    code = """
        from mindspore_fused import cli
        raise SystemExit(cli.main(["check"]))
    """
    *lines, summary = process.python(code).stdout.splitlines()
    skipped = [line for line in lines if "skipped" in line]
    count = len(lines) - len(skipped)
    assert summary == f"{count} of {count} match float64. {count} ran on kernels. Backend: cuda"
    assert skipped
    for line in skipped:
        assert line.startswith("residual_layer_norm")
        assert "bfloat16 +backward, eager: skipped. On a GPU MindSpore cannot" in line
