"""Builds the emulators and native test programs when a test first needs them."""

import fcntl
import os
from functools import cache

from tests.processes import ROOT, run

_CHECKED = "-O1 -g1 -fno-sanitize-recover=all"
VARIANTS = {
    "plain": {"CXX_FLAGS": "-O2"},
    "asan": {"CXX_FLAGS": f"{_CHECKED} -fsanitize=address,undefined"},
    "tsan": {"CXX_FLAGS": f"{_CHECKED} -fsanitize=thread"},
    "clang": {"CXX_FLAGS": "-O3", "CXX_COMPILER": "clang++"},
    "fuzz": {
        "CXX_FLAGS": f"{_CHECKED} -fsanitize=address,undefined,fuzzer-no-link",
        "CXX_COMPILER": "clang++",
    },
    "aarch64": {
        "CXX_FLAGS": "-O3",
        "CXX_COMPILER": "aarch64-linux-gnu-g++",
        "SYSTEM_NAME": "Linux",
        "SYSTEM_PROCESSOR": "aarch64",
    },
}


@cache
def built(target, variant="plain"):
    """The path of a CMake target's program or library."""
    tree = ROOT / "build" / variant
    tree.mkdir(parents=True, exist_ok=True)
    cmake = {"BUILD_TYPE": "None", **VARIANTS[variant]}
    cmake |= {"RUNTIME_OUTPUT_DIRECTORY": tree, "LIBRARY_OUTPUT_DIRECTORY": tree}
    own = {"TESTS": "ON", "PYTHON": "OFF", "CUDA": "OFF", "WERROR": os.getenv("MSF_WERROR", "OFF")}
    options = [f"-DCMAKE_{name}={value}" for name, value in cmake.items()]
    options += [f"-DMSF_{name}={value}" for name, value in own.items()]
    with (tree / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Test workers share the tree.
        run("cmake", "-S", ROOT, "-B", tree, "-G", "Ninja", *options)
        run("cmake", "--build", tree, "--target", target)
    return tree / (f"lib{target}.so" if target.startswith("msf_") else target)
