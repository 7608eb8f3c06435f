"""Generates a CUDA toolkit over which MindSpore's GPU plugin loads, from the plugin's own symbols.

runtime.cpp has the few functions that must work. All the others return 0, for success, and so do
MindSpore's own kernels: they compute nothing.
"""

import fcntl
import hashlib
import importlib.util
import os
import re
import shutil
from functools import cache
from pathlib import Path

from tests.processes import ROOT, run

RUNTIME_SOURCE = Path(__file__).with_name("runtime.cpp")
PLUGINS = Path(importlib.util.find_spec("mindspore").origin).parent / "lib" / "plugin"
PLUGIN = PLUGINS / "libmindspore_gpu.so.11.6"
RUNTIME, STOCK_KERNELS, DRIVER = "libemulated_runtime.so", "libcuda_ops.so.11", "libcuda.so.1"

# MindSpore reads their versions from the names of the files.
_FILE_NAMES = {"libcudart.so.11.0": "libcudart.so.11.6.55", "libcudnn.so.8": "libcudnn.so.8.5.0"}
_NVCC = '#!/bin/sh\necho "Cuda compilation tools, release 11.6, V11.6.55"\n'


@cache
def toolkit():
    """The folder for CUDA_HOME."""
    recipe = RUNTIME_SOURCE.read_text() + Path(__file__).read_text()
    key = hashlib.sha256(f"{PLUGIN} {PLUGIN.stat().st_size} {recipe}".encode()).hexdigest()
    home = ROOT / "build" / "gpu_plugin" / key[:16]
    home.parent.mkdir(parents=True, exist_ok=True)
    with (home.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Test workers share it.
        if not home.exists():
            draft = home.with_suffix(".draft")
            shutil.rmtree(draft, ignore_errors=True)
            _generate(draft)
            draft.rename(home)
    return home


def _generate(home):
    libraries, nvcc = home / "lib64", home / "bin" / "nvcc"
    libraries.mkdir(parents=True)
    nvcc.parent.mkdir()
    nvcc.write_text(_NVCC)
    nvcc.chmod(0o755)

    _link(libraries / RUNTIME, RUNTIME, RUNTIME_SOURCE)
    for soname, functions in _imports_by_library().items():
        _link_stubs(libraries, soname, functions)


def _symbols(library, which):
    return run("nm", "--dynamic", "--format=just-symbols", which, library).stdout.split()


def _imports_by_library():
    """A symbol's version is its library's soname. The driver's and MindSpore's have none."""
    needed = re.findall(r"NEEDED +(lib(?:cu|nv)\S+)", run("objdump", "-p", PLUGIN).stdout)
    imports = {soname: [] for soname in needed}
    stock_kernels = set(_symbols(PLUGINS / "gpu" / STOCK_KERNELS, "--defined-only"))
    for symbol in _symbols(PLUGIN, "--undefined-only"):
        name, _, version = symbol.partition("@")
        if version in imports:
            imports[version].append(name)
        elif name in stock_kernels:
            imports[STOCK_KERNELS].append(name)
        elif re.match("cu[A-Z]", name):
            imports[DRIVER].append(name)
    return imports


def _link_stubs(folder, soname, functions):
    result = "CountStockKernel()" if soname == STOCK_KERNELS else "0"
    source, library = folder.parent / "stubs.cpp", folder / _FILE_NAMES.get(soname, soname)
    aliases = [f'int {name}() __attribute__((alias("stub")));' for name in functions]
    lines = ["int CountStockKernel();", f"static int stub() {{ return {result}; }}", *aliases]
    source.write_text("\n".join(['extern "C" {', *lines, "}"]))
    _link(library, soname, source, "-Wl,--default-symver")
    if library.name != soname:
        (folder / soname).symlink_to(library.name)


def _link(library, soname, *arguments):
    options = ("-std=c++17", "-O1", "-shared", "-fPIC", f"-Wl,-soname,{soname}")
    run(os.getenv("CXX", "c++"), *options, *arguments, "-o", library)
