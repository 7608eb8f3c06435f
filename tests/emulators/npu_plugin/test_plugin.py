"""The package under MindSpore's Ascend plugin. A process has one device, so pytest runs again.

The glue is built as for an NPU, and our kernels run in the emulator. Kernel selection, argument
passing and copies are MindSpore's own.
"""

import sys
from pathlib import Path

import pytest

from tests.emulators.npu_plugin.toolkit import PLUGIN, environment
from tests.processes import run


@pytest.mark.slow
@pytest.mark.skipif(not PLUGIN.exists(), reason="this MindSpore has no Ascend plugin")
def test_inside():
    files = sorted(Path(__file__).with_name("inside").glob("[!_]*.py"))
    command = sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *files
    run(*command, **environment(), MINDSPORE_FUSED_BACKEND="native")
