"""The shape that docs/architecture.md describes."""

import ast
import graphlib
import re

import mindspore as ms
import pytest

from mindspore_fused._catalog import OPS, SAMPLES, SIGNATURES
from mindspore_fused._runtime import private_apis
from tests.processes import ROOT

PACKAGE = ROOT / "mindspore_fused"
LAYERS = [
    {"_catalog"},
    {"_entry_points"},
    {"_probes"},
    {"_runtime"},
    {"ops"},
    {"nn"},
    {"fusion", "missing_ops", "train"},
    {"benchmark"},
    {"__init__"},
    {"_check"},
    {"cli"},
    {"__main__"},
]
PUBLIC = {"mindspore", "mindspore.experimental", "mindspore.train"}

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imports(module):
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in MODULES else node.module


GRAPH = {module: set(imports(module)) & set(MODULES) for module in MODULES}


def layer(module):
    name = f"{module}.__init__".split(".")[1]
    return next(i for i, names in enumerate(LAYERS) if name in names)


def test_imports_run_one_way():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(MODULES)
    assert not [(a, b) for a, used in GRAPH.items() for b in used if layer(b) > layer(a)]


def test_only_the_package_itself_imports_the_stand_ins():
    folder = "mindspore_fused.missing_ops"
    users = {a for a, used in GRAPH.items() if any(b.startswith(folder) for b in used)}
    assert {name for name in users if not name.startswith(folder)} == {"mindspore_fused"}


def test_what_runs_without_mindspore_does_not_import_it():
    alone = [module for module in MODULES if layer(module) < layer("mindspore_fused._runtime")]
    assert {name for module in alone for name in imports(module)}.isdisjoint({"mindspore", "torch"})


def test_runtime_names_no_op():
    files = [rf"_catalog\.{name}\b" for name in SAMPLES]
    pattern = re.compile("|".join([*files, *(rf"\b{name}\b" for name in (*OPS, *SIGNATURES))]))
    sources = [*PACKAGE.glob("_runtime/*.py"), PACKAGE / "_probes.py"]
    sources += ROOT.glob("csrc/ascend/glue/*")
    assert not {(path.name, name) for path in sources for name in pattern.findall(path.read_text())}


def test_core_includes_no_backend():
    text = "".join(path.read_text() for path in ROOT.glob("csrc/core/*"))
    assert set(re.findall(r'#include "(\w+)/', text)) == {"core"}


def test_private_apis_are_imported_in_one_module():
    found = {name for module in MODULES for name in imports(module)}
    assert {name for name in found if name.split(".")[0] == "mindspore"} <= PUBLIC


@pytest.mark.parametrize("path", ["nn.cell:_gone", "_gone.module:name"])
def test_missing_private_api_names_the_version(path):
    with pytest.raises(ImportError, match=f"_gone.*MindSpore {ms.__version__} lacks"):
        private_apis._find(path)
