"""Generates a CANN toolkit over which MindSpore's Ascend plugin loads, from the plugin's files.

It is one library under many names. runtime.cpp has the few functions that must work. All the
others return 0, for success, and CANN's operators only log their names.
"""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
import sys
from functools import cache
from pathlib import Path

from tests.builds import built
from tests.processes import ROOT, run

RUNTIME_SOURCE = Path(__file__).with_name("runtime.cpp")
PLUGINS = Path(importlib.util.find_spec("mindspore").origin).parent / "lib" / "plugin"
PLUGIN = PLUGINS / "libmindspore_ascend.so.2"

_CALLERS = (
    "libmindspore_ascend.so.2",
    "libmindspore_ops_ascend.so",
    "../libmindspore_ge_backend.so",
    "ascend/libd_collective.so",
    "ascend/libmindspore_ascend_res_manager.so",
    "ascend/libmindspore_graph_ir.so",
    "**/libshmem.so",
)
_ALIASES = (
    "acl_dvpp_mpi acl_dvpp_op acl_op_compiler acl_tdt_channel aoe_executor ascend_hal c_sec "
    "cann_kb compress error_manager ge_runner graph hccl host_cpu_engine msprofiler nnopbase "
    "opapi opskernel platform runtime slice"
)
_IMPORTED = re.compile(r"(acl|rt[A-Z]|hal[A-Z]|Hccl|_ZNK?2ge)\w+")
_LOOKED_UP = re.compile(r"(acl(rt|mdl|op|prof|tdt|nn)?|Hccl)[A-Z]\w+|[A-Za-z]+HugeMem[A-Za-z]*")


def environment():
    """For a process that imports device.py."""
    home = toolkit()
    libraries = [str(home / "lib64"), os.getenv("LD_LIBRARY_PATH")]
    return {
        "ASCEND_HOME_PATH": str(home),
        "ASCEND_OPP_PATH": str(home / "opp"),
        "LD_LIBRARY_PATH": ":".join(filter(None, libraries)),
        # A stub cannot tell which argument takes the executor, so there is none to cache.
        "MS_DEV_RUNTIME_CONF": "aclnn_cache_queue_length:0",
        "EMULATED_KERNELS": str(built("msf_ascend_emulated")),
    }


@cache
def toolkit():
    """The folder for ASCEND_HOME_PATH."""
    recipe = RUNTIME_SOURCE.read_text() + Path(__file__).read_text()
    key = hashlib.sha256(f"{PLUGIN} {PLUGIN.stat().st_size} {recipe}".encode()).hexdigest()
    versions = f"{importlib.metadata.version('mindspore')}-{sys.implementation.cache_tag}"
    # MindSpore finds the toolkit by the word "latest" in the path of libascendcl.so.
    home = ROOT / "build" / "npu_plugin" / versions / "latest"
    home.parent.mkdir(parents=True, exist_ok=True)
    with (home.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Test workers share it.
        if not (home / key).exists():
            shutil.rmtree(home, ignore_errors=True)
            _generate(home)
            (home / key).touch()
    return home


def _generate(home):
    libraries, stubs = home / "lib64", home / "stubs.cpp"
    libraries.mkdir(parents=True)
    (home / "opp").mkdir()
    stubs.write_text(_stubs(_functions()))
    options = (
        "-std=c++17",
        "-D_GLIBCXX_USE_CXX11_ABI=0",
        "-shared",
        "-fPIC",
        "-o",
        libraries / "libascendcl.so",
    )
    run(os.getenv("CXX", "c++"), RUNTIME_SOURCE, stubs, *options)
    for name in _ALIASES.split():
        (libraries / f"lib{name}.so").symlink_to("libascendcl.so")


def _functions():
    """Those that the plugin links to, and those whose names it keeps for dlsym."""
    callers = [path for pattern in _CALLERS for path in PLUGINS.glob(pattern)]
    imports = run("nm", "--dynamic", "--format=just-symbols", "--undefined-only", *callers).stdout
    names = set(filter(_IMPORTED.fullmatch, imports.split()))
    names |= set(filter(_LOOKED_UP.fullmatch, run("strings", "--data", *callers).stdout.split()))
    return names | {f"{name}GetWorkspaceSize" for name in names if _is_operator(name)}


def _is_operator(name):
    return name.startswith("aclnn") and not name.endswith("GetWorkspaceSize")


def _stubs(functions):
    """They are weak, so that runtime.cpp's win."""
    lines = ['extern "C" {', "int Log(const char*);", "static long succeed() { return 0; }"]
    for name in sorted(functions):
        logs, succeeds = f'{{ return Log("{name}"); }}', '__attribute__((alias("succeed")));'
        lines.append(f"[[gnu::weak]] long {name}() {logs if _is_operator(name) else succeeds}")
    return "\n".join([*lines, "}"])
