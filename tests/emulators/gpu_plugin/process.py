"""Runs Python under MindSpore's real GPU plugin, with our CUDA kernels in the SIMT emulator.

Kernel selection, argument passing, caches and copies are MindSpore's own. Its kernels do nothing,
so only values that come from ours mean anything.
"""

import os
import textwrap

import pytest

from tests import processes
from tests.builds import built
from tests.emulators.gpu_plugin.toolkit import PLUGIN, RUNTIME, STOCK_KERNELS, toolkit

needs_plugin = pytest.mark.skipif(not PLUGIN.exists(), reason="this MindSpore has no GPU plugin")


def environment(capability=80):
    """For a process that imports device.py. `capability` is 75 for sm_75."""
    home = toolkit()
    libraries = home / "lib64"
    return {
        "CUDA_HOME": str(home),
        "PATH": f"{home / 'bin'}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": ":".join(filter(None, [str(libraries), os.getenv("LD_LIBRARY_PATH")])),
        # The runtime goes before its stubs, and the stock kernels before the plugin's own RPATH.
        "LD_PRELOAD": f"{libraries / RUNTIME} {libraries / STOCK_KERNELS}",
        "EMULATED_CAPABILITY": str(capability),
        "EMULATED_KERNELS": str(built("msf_cuda_emulated")),
    }


def python(code, capability=80, **options):
    """As `tests.processes.python`, on the GPU. The code finds device.py as `gpu`."""
    setup = "from tests.emulators.gpu_plugin import device as gpu\n"
    return processes.python(setup + textwrap.dedent(code), **environment(capability), **options)
