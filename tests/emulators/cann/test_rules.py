"""The stand-in toolkit builds a tiny project, and refuses it with each fault that CANN refuses."""

import pytest

from tests.processes import ROOT, run

pytestmark = pytest.mark.slow

TOOLKIT = ROOT / "tests" / "emulators" / "cann"

PROJECT = {
    "CMakeLists.txt": """
cmake_minimum_required(VERSION 3.20)
project(tiny CXX)
set(SOC_VERSION Ascend910B3)
set(ASCEND_CANN_PACKAGE_PATH $ENV{ASCEND_HOME_PATH})
include($ENV{ASCEND_HOME_PATH}/compiler/tikcpp/ascendc_kernel_cmake/ascendc.cmake)
include_directories(.)
ascendc_library(kernels STATIC kernel.cpp)
ascendc_include_directories(kernels PRIVATE .)
add_executable(host host.cpp)
target_link_libraries(host kernels)
""",
    "arguments.h": """
#include <cstdint>
constexpr int kCount = 2;
enum Kind { kPlain };
struct Span { uint64_t address; };
struct Args { Span spans[2]; int64_t value; };
""",
    "kernel.cpp": """
#include <arguments.h>
#include "kernel_operator.h"
extern "C" __global__ __aicore__ void tiny(Args args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  *reinterpret_cast<int64_t*>(args.spans[1].address) = args.value;
}
""",
    "host.cpp": """
#include "arguments.h"
#include "aclrtlaunch_tiny.h"
#include <cstdio>
int main() {
  int result[2] = {};
  Args args{{{}, {reinterpret_cast<uint64_t>(result)}}, 7};
  const uint32_t status = aclrtlaunch_tiny(1, nullptr, &args);
  std::printf("%u %d", status, result[0]);
}
""",
}

# Single objects, because to build the emulator for each fault would be slow.
HOST, STUBS = "host.cpp.o", "auto_gen/kernels/host_stub.cpp.o"
SECOND_KERNEL = '}\nextern "C" __global__ __aicore__ void other(Args args) {\n}'

# The text to replace, its replacement, what to build, and the complaint.
FAULTS = {
    "older chip": ("Ascend910B3", "Ascend910B", None, "not an Atlas A2 chip"),
    "no toolkit path": ("set(ASCEND_CANN_PACKAGE_PATH", "set(OTHER", None, "must name the toolkit"),
    "two kernels": ("value;\n}", f"value;\n{SECOND_KERNEL}", None, "one kernel"),
    "struct by value": ("nullptr, &args", "nullptr, args", HOST, "Args"),
    "const struct": ("  Args args{", "  const Args args{", HOST, "const Args"),
    "stub before struct": ('#include "arguments.h"', "", HOST, "aclrtlaunch_tiny.h:"),
    "constant in struct": ("spans[2]", "spans[kCount]", STUBS, "kCount"),
    "enum in struct": ("int64_t value", "Kind kind; int64_t value", STUBS, "Kind"),
    "base class": ("struct Args {", "struct Args : Span {", STUBS, "Args"),
    "project's includes": ("ascendc_include_directories(", "set(", STUBS, "arguments.h"),
}


def configure(folder, generator="Unix Makefiles", fault=("", "")):
    for name, text in PROJECT.items():
        (folder / name).write_text(text.replace(*fault))
    options = ["-S", folder, "-B", folder / "build", "-G", generator]
    return run("cmake", *options, check=False, ASCEND_HOME_PATH=str(TOOLKIT))


def make(folder, target):
    return run("make", "-C", folder / "build", target, check=False)


def complaint(done):
    assert done.returncode != 0
    return " ".join((done.stdout + done.stderr).split())  # CMake wraps its messages.


def test_sound_project_builds_once_and_leaves_by_products(tmp_path):
    assert configure(tmp_path).returncode == 0
    for target in (HOST, STUBS, "all"):
        done = make(tmp_path, target)
        assert done.returncode == 0, done.stderr
    assert run(tmp_path / "build" / "host").stdout == "0 7"

    run("cmake", "--install", tmp_path / "build", "--prefix", tmp_path / "prefix")
    installed = {path.name for path in (tmp_path / "prefix").rglob("*.*")}
    assert installed == {"libkernels.a", "aclrtlaunch_tiny.h"}
    assert "cannot build twice" in complaint(make(tmp_path, "all"))


def test_ninja_is_refused(tmp_path):
    assert "only under Unix Makefiles" in complaint(configure(tmp_path, "Ninja"))


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_is_refused(tmp_path, fault):
    old, new, target, message = FAULTS[fault]
    done = configure(tmp_path, fault=(old, new))
    if target:
        assert done.returncode == 0, done.stderr
        done = make(tmp_path, target)
    assert message in complaint(done)
