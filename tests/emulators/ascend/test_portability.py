"""What CANN's compiler rejects and g++ accepts, and the parts of the build that need no NPU."""

import re

import pytest

from tests.emulators.ascend.test_faults import INCLUDES
from tests.processes import ROOT, run

pytestmark = pytest.mark.slow

FORBIDDEN = {
    "a cast between float and unsigned or bool": r"\b(uitofp|fptoui)\b",
    "double": r"\bdouble\b",
    "the heap or an exception": r"@(_Zn[wa]|malloc|__cxa_throw)",
    "libm": r"@(llvm\.)?(sqrt|exp|log|pow|tanh|erf)|@_ZSt\d+(sqrt|exp|log|pow|tanh|erf)",
}


def offences(source):
    """Reads LLVM's unoptimised code, where every conversion and call is spelled out."""
    marker = '-D__aicore__=__attribute__((section("aicore")))'
    options = ["-S", "-emit-llvm", "-Xclang", "-disable-llvm-passes", marker, *INCLUDES, "-o-"]
    code = run("clang++", *options, source).stdout
    functions = re.findall(r"^define ([^@]*@([\w.]+).*?)\n(.*?)^}", code, re.MULTILINE | re.DOTALL)
    bodies = {name: body for header, name, body in functions if 'section "aicore"' in header}
    assert bodies
    text = "".join(bodies.values())
    found = {rule for rule, pattern in FORBIDDEN.items() if re.search(pattern, text)}
    # The compiler's own constructors and destructors carry no mark.
    called = set(re.findall(r"@(_ZNK?(?:3msf|St)\w+|_ZSt\w+)", text)) - set(bodies)
    if any(not re.search(r"[CD][12]Ev$", name) for name in called):
        found.add("a call of a host function")
    return found


@pytest.mark.parametrize(
    "source", sorted(ROOT.glob("csrc/ascend/kernels/*.cpp")), ids=lambda path: path.name
)
def test_kernel_is_clean(source):
    assert not offences(source)


def test_lint_finds_each_offence(tmp_path):
    source = tmp_path / "offender.cpp"
    source.write_text("""
        #include "ascend/kernels/common.h"
        __aicore__ float offender(bool flag, float x) {
          return float(flag) + x + sqrtf(x) * 0.1 + *new int + msf::ceil_div(3, 2);
        }""")
    assert offences(source) == {*FORBIDDEN, "a call of a host function"}


def test_build_without_cann_says_so(tmp_path):
    options = ["-DMSF_ASCEND=ON", "-DMSF_PYTHON=OFF"]
    done = run("cmake", "-S", ROOT, "-B", tmp_path, *options, check=False, ASCEND_HOME_PATH="")
    assert done.returncode != 0
    assert "needs the CANN toolkit" in done.stderr
