"""The manual's examples run, its links lead somewhere, and the names that it gives exist."""

import pkgutil
import re
import sys

import pytest

from tests.nn.test_twins import TWINS
from tests.processes import ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    script = tmp_path / "examples.py"  # A file, because MindSpore compiles from source text.
    script.write_text("\n".join(examples(page)))
    run(sys.executable, script, cwd=tmp_path, MINDSPORE_FUSED_BACKEND="native")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def resolve(name):
    """The object with a dotted name, importing the modules on the way, or None."""
    try:
        return pkgutil.resolve_name(re.sub(r"^msf\b", "mindspore_fused", name))
    except (AttributeError, ImportError):
        return None


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_mentioned_names_exist(page):
    mentioned = set(re.findall(r"\bmsf(?:\.\w+)+", page.read_text()))
    assert sorted(name for name in mentioned if resolve(name) is None) == []


# Each module of ours, and those of MindSpore whose names it could replace.
COUNTERPARTS = {
    "msf.nn": ["mindspore.nn", "mindspore.mint.nn", "mindspore.mint.optim"],
    "msf.ops": ["mindspore.ops", "mindspore.mint", "mindspore.mint.nn.functional"],
    "msf.train": ["mindspore.train"],
}


def migration_table(first_heading):
    """The rows of a table in migrating.md. Each cell is a list of the code spans in it."""
    text = (ROOT / "docs" / "migrating.md").read_text()
    (table,) = re.findall(rf"^\| {first_heading} \|.*\n.*\n((?:\|.*\n)+)", text, re.MULTILINE)
    rows = [row.strip("|").split("|") for row in table.splitlines()]
    return [[re.findall(r"`(.*?)`", cell) for cell in row] for row in rows]


def listed_replacements():
    return {
        (f"{ours}.{name}", f"{stock}.{name}")
        for (ours,), (stock,), names in migration_table("Import from")
        for name in names
    }


def shared_names():
    return {
        (f"{ours}.{name}", f"{stock}.{name}")
        for ours, modules in COUNTERPARTS.items()
        for stock in modules
        for name in resolve(ours).__all__
        if hasattr(resolve(stock), name)
    }


def test_migration_lists_every_name_shared_with_mindspore():
    differing = [(ours, stock) for (ours,), (stock,), _ in migration_table("Ours")]
    assert sorted([*listed_replacements(), *differing]) == sorted(shared_names())


def test_migration_promises_only_names_that_are_compared_with_mindspore():
    assert {ours for ours, _ in listed_replacements()} == {f"msf.{twin}" for twin in TWINS}


def test_migration_lists_every_new_name():
    listed = {
        f"{module}.{name}" for (module,), names in migration_table("Module") for name in names
    }
    public = {f"{module}.{name}" for module in COUNTERPARTS for name in resolve(module).__all__}
    assert listed == public - {ours for ours, _ in shared_names()}
