"""Builds the native libraries with CMake. All other metadata is in pyproject.toml."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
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


def generator(name: str, program: str) -> list[str]:
    found = shutil.which(program)
    if not found:
        raise SystemExit(f"This build needs `{program}`, and there is none on PATH. Install it")
    return ["-G", name, f"-DCMAKE_MAKE_PROGRAM={found}"]


def build_and_install(tree: Path, package: Path, options: list[str], **environment: str) -> None:
    for arguments in (
        ["-S", ROOT, "-B", tree, *options],
        ["--build", tree],
        ["--install", tree, "--component", "package", "--prefix", package],
    ):
        subprocess.run(
            ["cmake", *map(str, arguments)], env={**environment, **os.environ}, check=True
        )


class CMakeBuild(build_ext):
    def run(self) -> None:
        cuda = switch("MINDSPORE_FUSED_CUDA", "AUTO")
        ascend = switch("MINDSPORE_FUSED_ASCEND", "OFF")
        if not has_compiler():
            if "ON" in (cuda, ascend):
                raise SystemExit("The kernels that were asked for need a C++ compiler. Install one")
            self.warn("no C++ compiler found: installing without kernels, on the fallback alone")
            return
        import pybind11

        in_tree = self.inplace or self.editable_mode
        package = (ROOT if in_tree else Path(self.build_lib).resolve()) / "mindspore_fused"
        options = [
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DMSF_WERROR={os.environ.get('MSF_WERROR', 'OFF')}",
            f"-DMSF_CUDA={cuda}",
            f"-DMSF_ASCEND={ascend}",
        ]
        if ascend == "ON":
            # CANN links its objects in place, so it cannot build twice in one tree.
            with tempfile.TemporaryDirectory() as fresh:
                build_and_install(
                    Path(fresh).resolve(),
                    package,
                    options + generator("Unix Makefiles", "make"),
                    CMAKE_BUILD_PARALLEL_LEVEL=str(len(os.sched_getaffinity(0))),
                )
        else:
            # An editable install keeps its build tree, so that `make build` is incremental.
            kept = ROOT / "build" / sys.implementation.cache_tag
            tree = kept if in_tree else Path(self.build_temp).resolve()
            build_and_install(tree, package, options + generator("Ninja", "ninja"))


setup(
    ext_modules=[Extension("mindspore_fused._host", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
