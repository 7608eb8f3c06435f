"""Builds the native libraries with CMake. All other metadata is in pyproject.toml."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


def has_compiler() -> bool:
    chosen = shlex.split(os.environ.get("CXX", ""))[:1]
    return any(shutil.which(name) for name in chosen or ["c++", "g++", "clang++"])


def switch(variable: str, default: str) -> str:
    value = os.environ.get(variable, "")
    if value not in ("", "0", "1"):
        raise SystemExit(f"{variable} must be 0 or 1, not {value!r}")
    return {"": default, "0": "OFF", "1": "ON"}[value]


class CMakeBuild(build_ext):
    def run(self) -> None:
        if not has_compiler():
            self.warn("no C++ compiler found: installing without kernels, on the fallback alone")
            return
        import pybind11

        in_tree = self.inplace or self.editable_mode
        package = (ROOT if in_tree else Path(self.build_lib).resolve()) / "mindspore_fused"
        # An editable install keeps its build tree, so that `make build` is incremental.
        tree = (
            ROOT / "build" / sys.implementation.cache_tag
            if in_tree
            else Path(self.build_temp).resolve()
        )
        options = [
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DCMAKE_MAKE_PROGRAM={shutil.which('ninja')}",
            f"-DMSF_WERROR={os.environ.get('MSF_WERROR', 'OFF')}",
            f"-DMSF_CUDA={switch('MINDSPORE_FUSED_CUDA', 'AUTO')}",
            f"-DMSF_ASCEND={switch('MINDSPORE_FUSED_ASCEND', 'OFF')}",
        ]
        for arguments in (
            ["-S", ROOT, "-B", tree, "-G", "Ninja", *options],
            ["--build", tree],
            ["--install", tree, "--prefix", package],
        ):
            subprocess.run(["cmake", *map(str, arguments)], check=True)


setup(
    ext_modules=[Extension("mindspore_fused._host", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
